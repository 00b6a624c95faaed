"""Takes apart what `torch.compile` returns, so that a checkpoint can wrap the original again.

torch's own pickling is of no use for that. It forgets `Module.compile` and options such as
`dynamic`, and copies a compiled function together with the compiler's globals.
"""

import inspect
from types import FunctionType
from typing import Any, NamedTuple

from raykeep.state.user_code import cells_of
from raykeep.util.imported import imported

_DYNAMO = "torch._dynamo.eval_frame"
IN_PLACE = "_compiled_call_impl"  # where `Module.compile` puts its wrapper
_OF_THE_PROCESS = "dynamo_ctx", "_torchdynamo_wrapper_id"
_OF_THE_WRAPPING = "_forward", "get_compiler_config", "_torchdynamo_orig_callable"


class Wrapping(NamedTuple):
    """`compiler(**options)(original)` gives the wrapper."""

    compiler: type
    options: dict[str, Any]
    original: Any


def wrapping_of(value: Any) -> Wrapping | None:
    """None for anything but a wrapper, and for one that is pickled by its name."""
    if is_compiled_module(value):
        context, original = value.dynamo_ctx, value._orig_mod
    elif (context := _context_of(value)) is not None and not _is_importable(value):
        original = value._torchdynamo_orig_callable
    else:
        return None
    given = {name.lstrip("_"): each for name, each in vars(context).items()}
    names = given.keys() & inspect.signature(type(context)).parameters.keys()
    return Wrapping(type(context), {name: given[name] for name in sorted(names)}, original)


def is_compiled_module(value: object) -> bool:
    dynamo = imported(_DYNAMO)
    return isinstance(value, getattr(dynamo, "OptimizedModule", ()))


def without_internals(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    if "dynamo_ctx" not in attributes or not is_compiled_module(owner):
        return attributes
    return {name: each for name, each in attributes.items() if name not in _OF_THE_PROCESS}


def added_to(wrapper: Any) -> dict[str, Any]:
    """Return the attributes of a compiled module that wrapping it again would not give it."""
    found = without_internals(wrapper, vars(wrapper))
    forward = found["forward"]
    is_own = _context_of(forward) is wrapper.dynamo_ctx or forward == wrapper._call_lazy_check
    left_out = *_OF_THE_WRAPPING, *(["forward"] if is_own else [])
    return {name: each for name, each in found.items() if name not in left_out}


def _context_of(value: Any) -> Any:
    is_wrapper = (
        isinstance(value, FunctionType)
        and value.__globals__.get("__name__") == _DYNAMO
        and hasattr(value, "_torchdynamo_orig_callable")
    )
    return cells_of(value).get("self") if is_wrapper else None


def _is_importable(function: FunctionType) -> bool:
    found: Any = imported(function.__module__) if function.__module__ != "__main__" else None
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function
