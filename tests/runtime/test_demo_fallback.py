from pdserve_dev import backends
from pdserve_dev.demo import main


def test_with_no_cluster_the_demo_says_why_and_answers_locally(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["demo"])
    monkeypatch.setattr(backends, "existing", lambda: None)
    monkeypatch.setattr(backends.KindCluster, "obstacle", lambda: "needs Docker")
    monkeypatch.setattr(backends.NamespaceCluster, "obstacle", lambda: "needs root")
    main.run()
    shown = "".join(capfd.readouterr())
    assert "kind needs Docker, and the namespace cluster needs root" in shown
    assert "Paris" in shown.partition("Answer:")[2]
