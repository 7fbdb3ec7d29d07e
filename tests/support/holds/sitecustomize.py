"""Holds a cache owner at one stage of its start, until it gets SIGUSR1.

Put this folder on PYTHONPATH and name the stage in PDSERVE_TEST_HOLD: started, planned, allocated
or exported. The owner reports the stage before it waits, so /status shows where it is.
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
        if stage == os.environ["PDSERVE_TEST_HOLD"]:
            signal.sigwait({signal.SIGUSR1})

    owner.report = report_and_hold
