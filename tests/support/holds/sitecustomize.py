"""Holds a cache owner at stages of its start, each until it gets SIGUSR1.

Put this folder on PYTHONPATH and list the stages in PDSERVE_TEST_HOLD, with commas: started,
planned, allocated, exported. The owner reports a stage before it waits, so /status shows it.

PDSERVE_TEST_SLOW_STEP makes an engine compute that many seconds for each request, or "deadlock".
"""

import os
import signal
import sys

if "pdserve_runtime.builtin.owner" in sys.orig_argv and "PDSERVE_TEST_HOLD" in os.environ:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})

    from pdserve_runtime.builtin.owner import main as owner

    report = owner.report

    def report_and_hold(supervisor, stage):
        report(supervisor, stage)
        if stage in os.environ["PDSERVE_TEST_HOLD"].split(","):
            signal.sigwait({signal.SIGUSR1})

    owner.report = report_and_hold

if "pdserve_runtime.builtin.engine" in sys.orig_argv and "PDSERVE_TEST_SLOW_STEP" in os.environ:
    import threading
    import time

    from pdserve_runtime.builtin.engine.sequence import Sequence

    create, slow = Sequence.__init__, os.environ["PDSERVE_TEST_SLOW_STEP"]

    def create_slowly(self, request, *rest):
        create(self, request, *rest)
        if any(request.prompt):  # the warm-up's prompts are zeros
            if slow == "deadlock":
                threading.Event().wait()
            end = time.monotonic() + float(slow)
            while time.monotonic() < end:
                pass

    Sequence.__init__ = create_slowly

if "pdserve_runtime.builtin.owner" in sys.orig_argv and "PDSERVE_TEST_TRANSFER_FAULT" in os.environ:
    import faulty_transfers

    faulty_transfers.install(os.environ["PDSERVE_TEST_TRANSFER_FAULT"])
