"""FastDeploy's log files and event streams, cut at awkward places."""

from pdserve_runtime.router.dispatch.streams import PlainEvents
from pdserve_runtime.sidecar.fastdeploy.log_files import LogFiles


def test_each_line_is_copied_once_through_links_rotation_and_rewrites(tmp_path, capfd):
    logs, file = LogFiles(tmp_path), tmp_path / "a.log"

    def copied():
        logs.copy()
        return capfd.readouterr().out.splitlines()

    file.write_text("one\ntw")
    (tmp_path / "link.log").symlink_to(file)
    assert copied() == ["[a.log] one"]
    with file.open("a") as stream:
        stream.write("o\n")
    file.rename(tmp_path / "a.log.1")
    file.write_text("\x1b[31mERROR three\x1b[0m\n")
    assert copied() == ["[a.log] ERROR three", "[a.log.1] two"]
    file.write_text("INFO a longer line, whose prompt says ValueError: x\nunfinished")
    assert len(copied()) == 1 and copied() == ["[a.log] unfinished"] and not copied()
    assert logs.last_error() == "a.log: ERROR three"


def test_once_a_pod_has_served_only_a_files_name_is_told(tmp_path, capfd):
    logs, file = LogFiles(tmp_path), tmp_path / "a.log"
    file.write_text("ERROR at the start")
    logs.stop_quoting()
    assert capfd.readouterr().out == "[a.log] ERROR at the start\n" and not logs.last_error()
    with file.open("a") as stream:
        stream.write("INFO the prompt is\nSecretError: a secret\n")
    for reader in (logs, LogFiles(tmp_path)):
        reader.copy(last_words=True)
        assert not capfd.readouterr().out and reader.last_error() == f"in {file}"


def test_only_whole_events_pass_and_done_after_an_error_completes_nothing():
    stream = b'data: {"a":1} \n\ndata: {"error":{"message":"no room"}}\n\ndata: [DONE]\n\n'
    for cut in range(len(stream)):
        events = PlainEvents()
        assert events.take(stream[:cut]) + events.take(stream[cut:]) == b'data: {"a":1} \n\n'
        assert not events.complete and str(events.why_incomplete()) == "no room"
