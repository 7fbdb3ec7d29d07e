"""Runs in a pod that sees the node's processes, which are the test cluster's and no others.

signal POD_UID WORD SIGNAL    to the pod's one process that has WORD on its command line
signal "" kube-apiserver SIGNAL
usage POD_UID...              descriptors and private bytes of all their processes
"""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path


def processes_of(uid):
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if uid in (folder / "cgroup").read_text().replace("_", "-"):
                yield folder, (folder / "cmdline").read_text().split("\0")


def send(uid, word, name):
    (folder,) = (
        folder
        for folder, words in processes_of(uid)
        if folder.name != str(os.getpid()) and word in (words if uid else [Path(words[0]).name])
    )
    os.kill(int(folder.name), signal.Signals[name])


def usage(*uids):
    folders = [folder for uid in uids for folder, _ in processes_of(uid)]
    statuses = "".join((folder / "status").read_text() for folder in folders)
    private = 1024 * sum(map(int, re.findall(r"RssAnon:\s*(\d+)", statuses)))
    print(sum(len(list((folder / "fd").iterdir())) for folder in folders), private)


if __name__ == "__main__":
    {"signal": send, "usage": usage}[sys.argv[1]](*sys.argv[2:])
