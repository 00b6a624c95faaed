"""Measures this process's GPU memory by torch's allocator, and creates no CUDA context.

What the allocator has handed out shows a leak. What the device has given the process does not: it
grows with the allocator's cache, and falls and rises as vLLM sleeps and wakes.
"""

import gc
from typing import Any, NamedTuple

from raykeep.util.imported import imported
from raykeep.util.log import ignoring


class GpuUsage(NamedTuple):
    device: str  # its UUID, which is the same in every process
    size: int  # of the process's tensors
    headroom: int  # by which those can grow until an allocation fails


def usages() -> tuple[GpuUsage, ...]:
    """Return the usage of each GPU on which this process has had a tensor."""
    torch = imported("torch")
    if torch is None or not torch.cuda.is_initialized():
        return ()
    with ignoring(RuntimeError):  # a CUDA fault, which the next call reports
        cuda = torch.cuda
        used = (each for each in range(cuda.device_count()) if cuda.max_memory_allocated(each))
        return tuple(_usage(cuda, each) for each in used)
    return ()


def _usage(cuda: Any, index: int) -> GpuUsage:
    """Leave room for the peak, as a step needs far more than is held at its end."""
    free, total = cuda.mem_get_info(index)
    size, peak = cuda.memory_allocated(index), cuda.max_memory_allocated(index)
    within_reach = free + cuda.memory_reserved(index)
    # A peak beyond that was reached while another process had made way, as a sleeping vLLM does.
    at_the_peak = (within_reach if peak <= within_reach else total) - peak
    uuid = str(cuda.get_device_properties(index).uuid)
    return GpuUsage(uuid, size, min(within_reach - size, at_the_peak))


def trim() -> int:
    """Free the tensors that only cycles of garbage hold. Returns how many bytes that was."""
    before = sum(each.size for each in usages())
    gc.collect()
    return max(before - sum(each.size for each in usages()), 0)
