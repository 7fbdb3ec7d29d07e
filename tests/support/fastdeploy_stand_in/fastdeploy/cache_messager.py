"""One rank's cache messager, of the stand-in."""

import mmap
import signal
import socket
import sys
from pathlib import Path

from fastdeploy import hold

flags = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
rank = int(flags["--rank"])
listener = socket.create_server(("", int(flags["--rdma_port"])))
hold(f"hold-rank-{rank}")
with Path(f"/dev/shm/cache_ready_signal.{flags['--ipc_suffix']}").open("r+b") as file:
    memoryview(mmap.mmap(file.fileno(), 0)).cast("i")[rank] = 1
print(f"rank {rank} exported its cache", flush=True)
signal.pause()
