"""A pod keeps to the bytes that it has served, with no operator to close its gates."""

import shutil

from tests.support.pods import ModelPod

PROMPT = [10, 20, 30]


def test_a_container_that_restarts_on_other_files_stays_unready(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    same_pod = {"served_fingerprint_file": str(tmp_path / "served")}
    with ModelPod(model, **same_pod) as pod:
        answer = pod.wait_ready().complete(PROMPT)

    (template := model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with ModelPod(model, **same_pod) as pod:
        status = pod.wait_status(lambda now: now.stage.startswith("supervisor: the"), "the load")
        assert "files differ" in status.stage and status.phase == "Starting"
        assert pod.get("/readyz").status_code == pod.post(prompt=PROMPT).status_code == 503

    template.unlink()
    with ModelPod(model, **same_pod) as pod:
        assert pod.wait_ready().complete(PROMPT) == answer
