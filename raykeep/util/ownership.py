"""Says whose code a module is, the user's or a library's, and which objects are no one's state."""

import re
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from importlib.machinery import SourceFileLoader
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

from raykeep.util.imported import imported

F = TypeVar("F", bound=Callable[..., Any])

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Their variables are no actor's state even when they run from a checkout, as trainers often do.
_LIBRARIES = {
    *("raykeep", "ray", "torch", "numpy", "triton", "flash_attn", "tensordict", "transfer_queue"),
    *("transformers", "transformers_modules", "peft", "accelerate", "datasets", "trl", "swift"),
    *("deepspeed", "megatron", "vllm", "sglang", "verl", "openrlhf", "sitecustomize"),
}
_INSTALLED = re.compile(r"__.*__|_abc_.*|__import_.*|__.*_\d+.*|.*_\d{6,}_c\d+")
# Their objects are locks, threads, connections, logs and the like, which each process makes anew.
_OF_THE_PROCESS = (
    *("_thread.", "threading.", "asyncio.", "_asyncio.", "concurrent.", "multiprocessing."),
    *(
        "subprocess.",
        "socket.",
        "_socket.",
        "ssl.",
        "_ssl.",
        "sqlite3.",
        "weakref.",
        "_weakrefset.",
    ),
    *(
        "_contextvars.",
        "_struct.",
        "typing.",
        "_abc.",
        "__future__.",
        "psutil.",
        "ray.",
        "raykeep.calls.",
    ),
    *("logging.", "loguru.", "rich.", "tqdm.", "wandb.", "mlflow.", "swanlab.", "tensorboard."),
    *("tensorboardX.", "torch.utils.tensorboard.", "prometheus_client.", "opentelemetry."),
    *("requests.", "urllib3.", "httpx.", "httpcore.", "aiohttp.", "grpc.", "openai.", "anthropic."),
    *("botocore.", "boto3.", "redis.", "zmq.", "torch.utils.hooks.", "torch.cuda.streams."),
    *("torch._C._distributed", "torch.distributed.distributed_c10d.", "torch.profiler."),
    *("torch.distributed.device_mesh.", "vllm.entrypoints.", "vllm.engine.", "vllm.v1.engine."),
)


def by_class(function: F) -> F:
    """Cache a function of a class, which mypy does not take for hashable."""
    return cast(F, lru_cache(maxsize=4096)(function))


@by_class
def is_of_the_process(cls: Any) -> bool:
    """Say whether a class's instances mean something only in the process that made them."""
    return module_of(cls).startswith(_OF_THE_PROCESS)


def module_of(cls: Any) -> str:
    """Return the name of a class's module, and a dot. SWIG's types have none."""
    return f"{getattr(cls, '__module__', '')}."


def is_pythons_own(name: str) -> bool:
    """Say whether Python or `torch.compile` has put a name into a module or a class."""
    return "_" in name and _INSTALLED.fullmatch(name) is not None


def global_hooks() -> dict[str, Any]:
    """Return torch's tables of the hooks that it calls for every module or optimizer, by name."""
    modules = filter(None, map(imported, ("torch.nn.modules.module", "torch.optim.optimizer")))
    found = (item for module in modules for item in vars(module).items())
    return {n: each for n, each in found if n.startswith("_global_") and isinstance(each, dict)}


def is_a_namespace(value: Any) -> bool:
    """Say whether it is the `__dict__` of a module, as `exec` leaves that of `builtins` about."""
    name = value.get("__name__") if type(value) is dict else None
    return type(name) is str and getattr(sys.modules.get(name), "__dict__", None) is value


def module_name(value: Any) -> str:
    """Return the name of a module, or of the one that a class or a function is from."""
    if type(value) is FunctionType:  # whose `__module__` may be that of a function it wraps
        return str(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    return module_of(value)[:-1]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_installed(file: object) -> bool:
    return not isinstance(file, str) or "-packages/" in file or file.startswith(_STANDARD_LIBRARY)


@cache
def is_user_module(name: str) -> bool:
    """Say whether it is a script or from a checkout, and so no installed package."""
    if name == "__main__" or name not in sys.modules:  # its code came here pickled by value
        return name != "" and name not in sys.stdlib_module_names
    file = getattr(sys.modules[name], "__file__", None)
    return not _is_installed(file) and name.partition(".")[0] != "raykeep"


def is_user_code(value: type | FunctionType | ModuleType) -> bool:
    return is_user_module(module_name(value))


def _imported_modules() -> list[tuple[str, Any]]:
    return list(sys.modules.items())


class Ownership:
    """Says whose variables an actor keeps: the user's modules', and those of its own package."""

    def __init__(self, cls: type) -> None:
        self._packages = {cls.__module__.partition(".")[0]} - {"__main__", *sys.stdlib_module_names}

    def owns(self, value: type | FunctionType | ModuleType) -> bool:
        package = (name := module_name(value)).partition(".")[0]
        if package in _LIBRARIES:
            return False
        if not isinstance(value, ModuleType):
            return package in self._packages or is_user_module(name)
        file = vars(value).get("__file__")  # not by its name: a worker's `__main__` is Ray's
        return file is not None and (package in self._packages or not _is_installed(file))

    def modules(self) -> Iterator[ModuleType]:
        """Yield the user's modules that this process has imported."""
        for name, module in sorted(_imported_modules(), key=lambda item: item[0]):
            if type(module) is ModuleType and module_name(module) == name and self.owns(module):
                yield module


_listeners: list[weakref.WeakMethod[Callable[[ModuleType], None]]] = []


def after_each_import(listener: Callable[[ModuleType], None]) -> None:
    """Show a bound method each module whose source has just run, for as long as its object lives.

    A call may both import a module and change it, so no later look would show how it began.
    """
    if not _listeners:
        run = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            run(loader, module)
            for each in filter(None, [reference() for reference in _listeners]):
                each(module)

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]
    _listeners[:] = [*(each for each in _listeners if each()), weakref.WeakMethod(listener)]
