"""The stand-in's first process."""

import os
import shlex
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingTCPServer

import fastdeploy
from fastdeploy import flags, hold, is_on, log, serving

args = flags.parse()
logs = Path(os.environ.get("FD_LOG_DIR", "log"))
ready = Path(f"/dev/shm/cache_ready_signal.{args.engine_worker_queue_port}")
queues = []
ThreadingTCPServer.allow_reuse_address = ThreadingTCPServer.daemon_threads = True


def start_messager(rank):
    command = [sys.executable, "-S", Path(fastdeploy.__file__).with_name("cache_messager.py")]
    command += ["--rank", rank, "--rdma_port", args.rdma_ports[rank]]
    for flag in ("--engine_worker_queue_port", "--ipc_suffix"):
        command += [flag, args.engine_worker_queue_port]
    # Through a shell, which stays, as in the original.
    line = f"{shlex.join(map(str, command))} >{logs}/launch_cache_messager_{rank}.log 2>&1; true"
    subprocess.Popen(line, shell=True)


def serve(kind, port, handler, host=""):
    server = kind((host, port), handler)
    server.args = args
    threading.Thread(target=server.serve_forever, daemon=True).start()


def open_queue(port):
    if os.environ.get("FD_ENGINE_TASK_QUEUE_WITH_SHM") == "1":
        return socket.create_server(f"/dev/shm/fd_task_queue_{port}.sock", family=socket.AF_UNIX)
    return socket.create_server(("", port))


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # at once, whatever is in flight
    logs.mkdir(exist_ok=True)
    hold("hold-start")
    if is_on("leave-fork") and not os.fork():
        signal.pause()
    queues.extend(map(open_queue, (args.engine_worker_queue_port, args.cache_queue_port)))
    ready.unlink(missing_ok=True)
    ready.touch(0o600)
    ready.write_bytes(bytes(4 * args.tensor_parallel_size))
    for rank in range(args.tensor_parallel_size):
        start_messager(rank)
    while ready.read_bytes() != struct.pack("i", 1) * args.tensor_parallel_size:
        time.sleep(0.05)
    log("workerlog.0", "INFO loading weights")
    if is_on("hold-weights"):
        log("workerlog.0", "RuntimeError: the switch hold-weights is on")
    hold("hold-weights")
    if is_on("fail-start"):
        log("workerlog.0", "MemoryError: the switch fail-start is on")
        return
    if is_on("rename"):
        import setproctitle

        setproctitle.setproctitle("gunicorn: master")
    serve(ThreadingTCPServer, args.pd_comm_port, serving.Connector)
    if args.metrics_port not in (None, args.port):
        serve(ThreadingHTTPServer, args.metrics_port, serving.Api)
    serve(ThreadingHTTPServer, args.port, serving.Api, args.host)
    while True:
        time.sleep(60)


main()
ready.unlink()
