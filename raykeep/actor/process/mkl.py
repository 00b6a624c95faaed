"""Has MKL choose its vector-math kernels on one thread, before the user's code uses several.

MKL 2024, which torch's x86 wheels bundle, makes that choice at the first `cos`, `exp` or the like,
with no lock. A thread that comes in between gets a kernel with half the precision for that call. So
a recovered actor's first forward pass could now and then differ from an undisturbed one's.
"""

from functools import cache

from raykeep.util.imported import imported


def choose_kernels() -> None:
    if imported("torch"):
        _call_once()


@cache
def _call_once() -> None:
    import torch

    torch.ones(1, dtype=torch.float32, device="cpu").cos()
