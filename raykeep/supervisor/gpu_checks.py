"""Checks that torch can use this machine's GPUs, and that a recipe fits in their memory."""

import re
from importlib.util import find_spec
from pathlib import Path

from raykeep.probe import gpus
from raykeep.supervisor.preflight import Check, Needs, graded
from raykeep.util.log import ignoring
from raykeep.util.memory import amount

_TIMEOUT = 10.0


def read_gpus() -> list[gpus.Gpu]:
    return gpus.GpuReader().latest(_TIMEOUT)


def check_gpus(found: list[gpus.Gpu], needs: Needs) -> list[Check]:
    """Return no check on a machine without GPUs."""
    if not found:
        return []
    if broken := [each.readings for each in found if each.readings["used"] is None]:
        text = f"GPU {broken[0]['index']} cannot be read: {broken[0].get('error')}"
        return [graded("driver", text, "look for an Xid in the kernel log", may=True)]
    return [_driver(gpus.driver_cuda_version(), torch_cuda(), needs), _memory(found, needs)]


def torch_cuda() -> tuple[int, int] | None:
    """Return the CUDA that torch was built for. It is read as text: an import takes seconds."""
    with ignoring(OSError):
        if (spec := find_spec("torch")) and spec.origin:
            text = Path(spec.origin).with_name("version.py").read_text()
            if match := re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", text, re.MULTILINE):
                return int(match[1]), int(match[2])
    return None


def _driver(driver: tuple[int, int] | None, built: tuple[int, int] | None, needs: Needs) -> Check:
    will = bool(needs.gpu_memory)
    if built is None:
        text = "this machine has GPUs, and the torch beside raykeep has no CUDA"
        advice = "install a CUDA build, or ask for no GPU"
        return graded("driver", text, advice, may=True, will=will)
    supported = f"{driver[0]}.{driver[1]}" if driver else "an unknown version"
    text = f"torch is built for CUDA {built[0]}.{built[1]}, and the driver supports {supported}"
    # Within a major version an older driver will do.
    is_old = driver is not None and driver[0] < built[0]
    advice = "update the driver, or install a torch for its CUDA"
    return graded("driver", text, advice, may=is_old, will=is_old and will)


def _memory(found: list[gpus.Gpu], needs: Needs) -> Check:
    readings = [each.readings for each in found]
    free = min(each["size"] - each["used"] for each in readings)
    text = f"each of {len(found)} GPUs has at least {amount(free)} free"
    if needs.gpu_memory:
        text = f"the fullest GPU needs about {amount(needs.gpu_memory)}, and {text}"
    advice = "raise policy.ranks, lower a micro_batch, or use LoRA or gradient checkpointing"
    will = max(each["size"] for each in readings) < needs.least_gpu_memory
    return graded("gpu", text, advice, may=free < needs.gpu_memory, will=will)
