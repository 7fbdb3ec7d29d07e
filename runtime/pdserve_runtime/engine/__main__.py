import socket

from pdserve_runtime import limits
from pdserve_runtime.engine.tuning import tune_process
from pdserve_runtime.launch import Launch, run_child


def main(launch: Launch, supervisor: socket.socket) -> None:
    tune_process(launch.options.threads or limits.usable_cores())

    from pdserve_runtime.engine.start import serve  # Paddle reads its settings on import

    serve(launch, supervisor)


run_child("engine", main)
