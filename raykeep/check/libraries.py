"""Says which changes are a library's own caches, counters and bookkeeping, and so no loss."""

import random
from typing import Any

import numpy.random

from raykeep.util.imported import imported
from raykeep.util.ownership import by_class, module_of

# They shard, wrap or compile the user's model, and build all else again in each process.
_ENGINES = "deepspeed.", "torch.distributed.", "torch._dynamo."
# What they hold of the user's. The state of a communication hook is that too.
_OF_THE_USER = {"_modules", "_comm_hooks", "optimizer", "client_optimizer", "lr_scheduler"}
_TABLES = {"_parameters", "_buffers", "_modules"}
# What they leave on a module or a parameter whose weights they manage.
_MARKS = {
    *("ds_id", "ds_grads_remaining", "_hp_mapping", "get_full_hp_param"),
    *("_is_flat_param", "_fsdp_flattened", "_is_fsdp_managed_module"),
}
_ON_A_MODULE = "ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn", "__composable", "_ex"


@by_class
def _is_engine(cls: Any) -> bool:
    is_mixed_in = any(each.__name__ == "FSDPModule" for each in cls.__bases__)
    module = module_of(cls)
    is_state = module.startswith(("torch.distributed.algorithms.", "torch.distributed.tensor."))
    return module.startswith(_ENGINES) and not is_mixed_in and not is_state


def followed(owner: Any, slots: dict[Any, Any]) -> dict[Any, Any]:
    """Leave out the attributes that are an engine's bookkeeping."""
    if _is_engine(type(owner)):
        return {name: each for name, each in slots.items() if name in _OF_THE_USER}
    is_sharded = type(slots.get("_parameters")).__name__ == "ZeROOrderedDict"
    if not is_sharded and _MARKS.isdisjoint(slots):
        return {n: e for n, e in slots.items() if n != "_spec"} if "_spec" in slots else slots
    tensor = imported("torch").Tensor
    if isinstance(owner, tensor):
        return {}
    return {
        name: each
        for name, each in slots.items()
        if not name.startswith(_ON_A_MODULE) and "hook" not in name
        if not (isinstance(each, tensor) and hasattr(each._base, "_is_flat_param"))
    }


def is_managed(tensor: Any) -> bool:
    """Say whether an engine gives this tensor its memory, and frees it between uses."""
    own = getattr(tensor, "__dict__", ())
    return not _MARKS.isdisjoint(own) or hasattr(getattr(tensor, "_base", None), "_is_flat_param")


def is_private(name: Any) -> bool:
    """Say whether an attribute of a library's object is the library's own business."""
    is_structure = name in _TABLES or "hook" in str(name) or str(name).startswith("__")
    return type(name) is str and name.startswith("_") and not is_structure


def decides_what_comes_next(value: Any) -> bool:
    """Say whether it is a random generator or an iterator, which is never a mere cache."""
    cls, torch = type(value), imported("torch")
    generators = random.Random, numpy.random.Generator, numpy.random.RandomState
    is_random = issubclass(cls, generators) or (torch is not None and cls is torch.Generator)
    return is_random or (hasattr(cls, "__next__") and not hasattr(cls, "write"))
