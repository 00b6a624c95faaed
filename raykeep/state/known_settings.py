"""Lists the process-wide settings that can change a result, with the way to read and set each.

Reading one imports nothing and does not start CUDA. The names and the values are stored, so they
are plain, and the names never change.
"""

import decimal
import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from raykeep.util.log import ignored

logger = logging.getLogger(__name__)

_SMALLEST_NORMAL = sys.float_info.min
_OF_A_DECIMAL_CONTEXT = "prec", "rounding", "Emin", "Emax", "capitals", "clamp"
# What follows `_get_` and `_set_` in the names of torch's functions, with the default.
_FLAGS = {
    "cpu_allow_fp16_reduced_precision_reduction": False,
    "cublas_allow_fp16_accumulation": False,
    "cudnn_benchmark": False,
    "cudnn_depthwise_kernel": "auto",
    "cudnn_deterministic": False,
    "cudnn_enabled": True,
    "deterministic_fill_uninitialized_memory": True,
    "math_sdp_allow_fp16_bf16_reduction": False,
    "miopen_immediate": False,
    "mkldnn_deterministic": False,
    "mkldnn_enabled": True,
    "nnpack_enabled": True,
}
_ATTENTION_KERNELS = "flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable"
# Each comes after those that it inherits from.
_FP32_PRECISIONS = {
    ("generic", "all"): "none",
    ("cuda", "all"): "none",
    ("cuda", "matmul"): "none",
    ("cuda", "conv"): "tf32",
    ("cuda", "rnn"): "tf32",
    **{("mkldnn", operator): "none" for operator in ("all", "matmul", "conv", "rnn")},
}


class Setting(NamedTuple):
    """To write one may change those that are listed after it."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    default: Any = ...  # its value just after the library's import, if that is the same everywhere
    is_polled: bool = True  # if not, it changes only together with one that is


@cache
def known_settings(torch: Any) -> list[Setting]:
    """Return them in the order in which to write them. `torch` is None until it is imported."""
    return [
        Setting("working directory", _working_directory, _change_directory),
        Setting("numpy.seterr", numpy.geterr, lambda errors: numpy.seterr(**errors)),
        Setting("decimal context", _decimal_context, _set_decimal_context),
        *((*_of_torch(torch), *_of_autocast(torch), *_of_kernels(torch)) if torch else ()),
        *(_of_tf32(torch._C) if torch else ()),
    ]


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError as error:  # it has been removed
        ignored(error)
        return None


def _change_directory(path: str | None) -> None:
    if path is not None and Path(path).is_dir():
        os.chdir(path)
    elif path is not None:
        logger.warning("%s had been made the working directory, and is gone", path)


def _decimal_context() -> tuple[Any, ...]:
    now = decimal.getcontext()
    return now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, now.traps.copy()


def _set_decimal_context(values: tuple[Any, ...]) -> None:
    for name, value in zip((*_OF_A_DECIMAL_CONTEXT, "traps"), values, strict=True):
        setattr(decimal.getcontext(), name, value)


def _of_torch(torch: Any) -> Iterator[Setting]:
    def default_device() -> str | None:  # `get_default_device` would start CUDA
        context = vars(torch._GLOBAL_DEVICE_CONTEXT).get("device_context")
        return None if context is None else str(context.device)

    yield Setting("torch default device", default_device, torch.set_default_device, None)
    get, put = torch.get_default_dtype, torch.set_default_dtype
    yield _dtype(torch, "torch default dtype", get, put, "float32")
    yield Setting("torch grad mode", torch.is_grad_enabled, torch.set_grad_enabled, True)
    yield Setting(
        "torch deterministic algorithms",
        lambda: (
            torch._C._get_deterministic_algorithms(),
            torch._C._get_deterministic_algorithms_warn_only(),
        ),
        lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        (False, False),
    )
    yield Setting(
        "torch anomaly mode",
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda mode: torch.set_anomaly_enabled(*mode),
        (False, True),
    )
    threads = os.environ.get("OMP_NUM_THREADS", "")  # which Ray sets
    default = int(threads) if threads.isdecimal() else ...
    yield Setting("torch threads", torch.get_num_threads, torch.set_num_threads, default)
    flushes = partial(_SMALLEST_NORMAL.__truediv__, 2.0)  # torch has no way to ask
    yield Setting("torch flush denormal", lambda: flushes() == 0, torch.set_flush_denormal, False)
    checks = torch.distributions.Distribution
    get, put = lambda: checks._validate_args, checks.set_default_validate_args
    yield Setting("torch distributions validate", get, put, __debug__)
    for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion"):
        get, put = (getattr(torch.__future__, f"{verb}_{name}") for verb in ("get", "set"))
        yield Setting(f"torch {name}", get, put, False)


def _dtype(
    torch: Any, name: str, get: Callable[[], Any], put: Callable[[Any], object], default: str
) -> Setting:
    names = {v: str(v).split(".")[1] for v in vars(torch).values() if type(v) is torch.dtype}
    return Setting(name, lambda: names[get()], lambda dtype: put(getattr(torch, dtype)), default)


def _of_autocast(torch: Any) -> Iterator[Setting]:
    def depth() -> Any:
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting()

    def set_depth(wanted: int) -> None:
        while depth() < wanted:
            torch.autocast_increment_nesting()
        while depth() > wanted:
            torch.autocast_decrement_nesting()

    for device, dtype in (("cpu", "bfloat16"), ("cuda", "float16")):
        get, put = partial(torch.is_autocast_enabled, device), torch.set_autocast_enabled
        yield Setting(f"torch autocast {device}", get, partial(put, device), False)
        get, put = partial(torch.get_autocast_dtype, device), torch.set_autocast_dtype
        yield _dtype(torch, f"torch autocast {device} dtype", get, partial(put, device), dtype)
    get, put = torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    yield Setting("torch autocast cache", get, put, True)
    yield Setting("torch autocast depth", depth, set_depth, 0)  # at 0 it empties that cache


def _of_kernels(torch: Any) -> Iterator[Setting]:
    core, backends = torch._C, torch.backends
    for name, default in (_FLAGS | {"qengine": ..., "sdp_priority_order": ...}).items():
        if get := getattr(core, f"_get_{name}", None):
            yield Setting(f"torch {name}", get, getattr(core, f"_set_{name}"), default)
    for name in _ATTENTION_KERNELS:
        if get := getattr(core, f"_get_{name}_sdp_enabled", None):
            put = getattr(core, f"_set_sdp_use_{name}")
            yield Setting(f"torch {name} attention", get, put, name != "fa3")
    for name in (f"cublas_allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16")):
        get, put = getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}")
        is_pair = isinstance(get(), tuple)  # from torch 2.10
        default = (True, True) if is_pair else True
        yield Setting(f"torch {name}", get, partial(_spread, put), default)
    for name, default in (("linalg", "default"), ("blas", "cublas")):
        if not torch.version.hip:  # whose choice depends on the GPU, and so starts it
            get = partial(_lower_name, getattr(core, f"_get_{name}_preferred_backend"))
            put = getattr(backends.cuda, f"preferred_{name}_library")
            yield Setting(f"torch {name} library", get, put, default)
    get, put = backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled
    yield Setting("torch attention fast path", get, put, True)
    if (einsum := getattr(backends, "opt_einsum", None)) and einsum.is_available():
        for name, default in (("enabled", True), ("strategy", "auto")):
            get, put = partial(getattr, einsum, name), partial(setattr, einsum, name)
            yield Setting(f"torch opt_einsum {name}", get, put, default)


def _spread(put: Callable[..., object], value: Any) -> None:
    put(*value) if isinstance(value, tuple) else put(value)


def _lower_name(get: Callable[[], Any]) -> str:
    return _name_of(get())


@cache
def _name_of(member: Any) -> str:
    """Name a member of one of torch's enums. Its own `name` searches them all."""
    return str(member.name).lower()


def _of_tf32(core: Any) -> Iterator[Setting]:
    """From torch 2.9 the two older settings raise once they disagree with the newer ones."""
    is_old = not hasattr(core, "_get_fp32_precision_getter")
    for name, default in (("float32_matmul_precision", "highest"), ("cudnn_allow_tf32", True)):
        get, put = getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}")
        yield Setting(f"torch {name}", get, put, default, is_polled=is_old)
    for place, precision in () if is_old else _FP32_PRECISIONS.items():
        get = partial(core._get_fp32_precision_getter, *place)
        put = partial(core._set_fp32_precision_setter, *place)
        yield Setting(f"torch {'.'.join(place)} fp32_precision", get, put, precision)
