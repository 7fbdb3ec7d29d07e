"""The test's side of `holds/faulty_engine.py`."""

import psutil

from tests.support.pods import HOLDS
from tests.support.waiting import wait_for


class EngineFaults:
    """Switches for the engines of every pod that is started with `env`."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": str(HOLDS), "PDSERVE_TEST_ENGINE_FAULTS": str(folder)}

    def hold_starts(self):
        """Until `release_starts`, a new engine waits before it imports anything."""
        (self._folder / "hold").touch()
        return self

    def release_starts(self):
        (self._folder / "hold").unlink(missing_ok=True)

    def arm(self, kind):
        """Faults the next answer after two tokens: "stop", "deadlock", or seconds to compute."""
        (self._folder / "fault").write_text(str(kind))


def wait_stopped(*pods):
    """Returns the pod whose engine a "stop" fault has stopped. SIGCONT lets the engine go on."""
    engines = {pod: pod.child("engine") for pod in pods}
    return wait_for(
        lambda: next((p for p in pods if engines[p].status() == psutil.STATUS_STOPPED), None),
        "an engine to stop",
    )
