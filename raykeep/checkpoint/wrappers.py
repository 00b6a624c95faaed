"""Looks through the wrappers of torch.compile, DistributedDataParallel, FSDP1 and DeepSpeed."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_CHILDREN = "_orig_mod", "_fsdp_wrapped_module", "module"
_IN_A_NAME = re.compile(r"_orig_mod\.|_(?:checkpoint|fsdp)_wrapped_module\.")


def has_own_config(module: Any) -> bool:
    """Say whether it holds a transformers config itself. A wrapper only forwards to one."""
    return hasattr(getattr(module, "__dict__", {}).get("config"), "save_pretrained")


def layers_of(model: Any) -> list[Any]:
    """Return the wrappers, outermost first, and last the model."""
    children = {} if has_own_config(model) else getattr(model, "_modules", {})
    inner = next((children[name] for name in _CHILDREN if name in children), None)
    return [model] if inner is None else [model, *layers_of(inner)]


def by_plain_names(weights: Mapping[str, T]) -> dict[str, T]:
    """Strip what the wrappers add to the weights' names."""
    names = [_IN_A_NAME.sub("", name) for name in weights]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, weights.values(), strict=True))
