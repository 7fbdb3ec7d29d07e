"""Picks the memory back end. CUDA is imported only where a GPU was asked for."""

from pdserve_runtime.cache.arena import Arena, Handle
from pdserve_runtime.cache.host import HostArena
from pdserve_runtime.cache.sizing import Memory
from pdserve_runtime.contract import Device, PodConfig
from pdserve_runtime.process.host import container_memory_limit, machine_memory


def find_memory(config: PodConfig) -> Memory:
    if config.device == "gpu":
        from pdserve_runtime.cache import cuda

        return Memory(cuda.total_memory(), "the GPU's memory", exclusive=True)
    limit = config.memory_limit
    known = container_memory_limit() if limit == "container" else limit
    if known is None or known > machine_memory():
        return Memory(machine_memory(), "the machine's memory", exclusive=False)
    return Memory(known, "the memory limit", exclusive=True)


def allocate_arena(device: Device, nbytes: int) -> Arena:
    if device == "gpu":
        from pdserve_runtime.cache.cuda import CudaArena

        return CudaArena.allocate(nbytes)
    return HostArena.allocate(nbytes)


def open_arena(device: Device, handle: Handle, nbytes: int) -> Arena:
    if device == "gpu":
        from pdserve_runtime.cache.cuda import CudaArena

        return CudaArena.open(handle)
    return HostArena.open(handle, nbytes)
