"""Holds a cache owner at stages of its start, each until it gets SIGUSR1.

Put this folder on PYTHONPATH and list the stages in PDSERVE_TEST_HOLD, with commas: started,
planned, allocated, exported. The owner reports a stage before it waits, so /status shows it.
"""

import os
import signal
import sys

if "pdserve_runtime.cache" in sys.orig_argv and "PDSERVE_TEST_HOLD" in os.environ:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})

    from pdserve_runtime.cache import owner

    report = owner.report

    def report_and_hold(supervisor, stage):
        report(supervisor, stage)
        if stage in os.environ["PDSERVE_TEST_HOLD"].split(","):
            signal.sigwait({signal.SIGUSR1})

    owner.report = report_and_hold
