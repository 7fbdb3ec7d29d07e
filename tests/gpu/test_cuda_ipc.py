"""Real CUDA IPC between real processes. It needs no Paddle."""

from tests.support.cuda_checks import share_and_transfer


def test_processes_share_and_transfer_device_memory(tiny_model, new_socket):
    share_and_transfer(tiny_model, new_socket(), new_socket())
