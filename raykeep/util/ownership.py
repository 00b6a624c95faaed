"""Says whose code a module is, the user's or a library's, and which objects are no one's state."""

import re
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

from raykeep.util.imported import imported

F = TypeVar("F", bound=Callable[..., Any])

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# These are libraries even when they run from a checkout, as trainers often do.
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
    "torch.distributed.device_mesh.",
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


def _imported_modules() -> list[tuple[str, Any]]:
    return list(sys.modules.items())


class Ownership:
    """The user's code is what is not installed, and the package of the actor's class `cls`."""

    def __init__(self, cls: type) -> None:
        self._package = cls.__module__.partition(".")[0]
        self._known: dict[str, bool] = {}

    def owns(self, value: type | FunctionType | ModuleType) -> bool:
        if type(value) is FunctionType:  # whose `__module__` may be that of a function it wraps
            return self._owns(str(value.__globals__.get("__name__")))
        if isinstance(value, ModuleType):
            return self._owns_module(value)
        return (name := module_of(value)[:-1]) != "" and self._owns(name)

    def modules(self) -> Iterator[ModuleType]:
        """Yield the user's modules that this process has imported."""
        for name, module in sorted(_imported_modules(), key=lambda item: item[0]):
            is_module = name.partition(".")[0] not in _LIBRARIES and type(module) is ModuleType
            if is_module and module.__name__ == name and self._owns_module(module):
                yield module

    def _owns(self, name: str) -> bool:
        if name not in self._known:
            module = sys.modules.get(name)
            # A script's code comes to a worker by value, with no module behind it.
            is_by_value = name == "__main__" or not isinstance(module, ModuleType)
            is_known = name.partition(".")[0] in _LIBRARIES or name in sys.stdlib_module_names
            self._known[name] = name == "__main__" or (
                not is_known and (is_by_value or self._owns_module(module))
            )
        return self._known[name]

    def _owns_module(self, module: Any) -> bool:
        names = vars(module)
        package, file = str(names.get("__name__")).partition(".")[0], names.get("__file__")
        if package in _LIBRARIES or not isinstance(file, str):
            return False
        if "-packages/" in file or file.startswith(_STANDARD_LIBRARY):
            return package == self._package != "__main__"
        return True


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
