"""A STAND-IN for FastDeploy, which cannot run without a GPU. It runs no model.

It has FastDeploy's flags, processes, ports, signal, log files and dispatch, as docs/fastdeploy.md
gives them. An answer is the prompt's words, which a decode pod can get only from its prefill pod.
Like 2.5, it logs prompts whatever FD_LOG_REQUESTS says, and it knows no cache_salt.

A file in the folder $STAND_IN_SWITCHES turns on the behaviour of that name:

    hold-start     stay where the signal of an earlier run has not been replaced yet
    hold-rank-N    that rank's messager does not set the signal
    hold-weights   open no port; the signal has risen already
    fail-start     when the weights have loaded, log an error and exit with code 0
    health-304     /health answers 304
    rename         change the process title, as gunicorn does
    hold-prefill   do not push
    fail-prefill   report an error instead of pushing
    damage-push    push the prompt without its digits, and report no error
    refuse-push    turn a push away, as a decode pod with no free blocks does
    reschedule     end an answer early, with the finish reason pd_reschedule
    lose-answer    answer 200 with no body, as the original does after an error in a whole answer
    crash          end at the next request, with its prompt in the last lines of log and console
    busy           answer 429
    leave-fork     start a fork that outlives this process, with the same command line
    hold-stream    stop after an answer's first word
"""

import os
import time
from pathlib import Path


def is_on(switch):
    return Path(os.environ.get("STAND_IN_SWITCHES", "/nowhere"), switch).exists()


def hold(switch):
    while is_on(switch):
        time.sleep(0.05)


def log(file, line):
    with Path(os.environ.get("FD_LOG_DIR", "log"), file).open("a") as stream:
        print(line, file=stream)
