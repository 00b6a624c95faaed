"""Decides how a fingerprint looks into the instances of each class."""

from collections import deque
from collections.abc import Mapping
from enum import Enum
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import ray
from ray.actor import ActorHandle

from raykeep.calls.handle import GroupHandle, Handle, RemoteMethod
from raykeep.calls.serialization import VersionRef
from raykeep.state import compiled, fsdp, libraries
from raykeep.state.attributes import pickles_by_attributes
from raykeep.state.transient import MODULE_MEMBERS
from raykeep.state.user_code import names_in
from raykeep.util.imported import imported
from raykeep.util.ownership import by_class, is_user_code

# Modules whose objects mean something only in one process, as the id in a hook's handle does.
_OF_THE_PROCESS = (
    *("builtins.", "logging.", "ray.", "threading.", "asyncio.", "concurrent.", "subprocess."),
    *("torch.distributed.", "torch.utils.hooks."),
)
_VALUE_MODULES = {"datetime", "decimal", "fractions", "pathlib", "pathlib._local", "uuid"}


class Style(Enum):
    """How the instances of a class are looked into."""

    OPAQUE = "only its type is noted"
    NAMED = "by its repr"
    VALUE = "by its pickle, as it is small and immutable"
    TENSOR = "tensor"
    ARRAY = "array"
    CONTAINER = "container"
    MODULE = "module"
    OPTIMIZER = "an optimizer or a learning-rate schedule"
    OBJECT = "by its attributes, all of which are restored"
    SELF_SAVING = "by its attributes, of which some may not be restored"


@by_class
def style_of(cls: Any) -> Style:
    if torch := imported("torch"):
        if issubclass(cls, torch.Tensor):
            return Style.TENSOR
        if issubclass(cls, torch.nn.Module):
            return Style.MODULE
        if issubclass(cls, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            return Style.OPTIMIZER
        if libraries.holds_flat_shards(cls):
            return Style.OPTIMIZER
    if issubclass(cls, numpy.ndarray):
        return Style.ARRAY
    if issubclass(cls, Handle | GroupHandle | VersionRef | Enum):
        return Style.NAMED
    if issubclass(cls, numpy.generic | range) or cls.__module__ in _VALUE_MODULES:
        return Style.VALUE
    if issubclass(cls, list | tuple | deque | dict | set | frozenset | bytearray):
        return Style.CONTAINER
    is_remote = issubclass(cls, ray.ObjectRef | ActorHandle | RemoteMethod)
    if is_remote or issubclass(cls, type) or f"{cls.__module__}.".startswith(_OF_THE_PROCESS):
        return Style.OPAQUE
    is_plain = pickles_by_attributes(cls) and not hasattr(cls, "load_state_dict")
    return Style.OBJECT if is_plain and is_user_code(cls) else Style.SELF_SAVING


@by_class
def has_native_state(cls: Any) -> bool:
    """Say whether pickle stores something other than an instance's attributes, as of a C type."""
    if style_of(cls) is Style.OPAQUE:
        return cls.__module__ == "builtins" and hasattr(cls, "__next__")
    is_code = any("__call__" in vars(each) or "state_dict" in vars(each) for each in cls.__mro__)
    return style_of(cls) is Style.SELF_SAVING and not (is_code or pickles_by_attributes(cls))


def held_aside(value: Any, cls: Any) -> list[Any]:
    """Return what a function or a container holds besides its variables or its members."""
    if cls is partial:
        return [*value.args, *value.keywords.values()]
    if cls is MethodType or cls is BuiltinMethodType:
        return [] if isinstance(value.__self__, ModuleType | None) else [value.__self__]
    if cls is FunctionType:
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return list(defaults) if defaults and is_user_code(value) else []
    is_subclass = cls.__dictoffset__ and style_of(cls) is Style.CONTAINER and is_user_code(cls)
    return [each for _, each in sorted(vars(value).items())] if is_subclass else []


@by_class
def _not_caches(cls: Any, names: tuple[str, ...]) -> list[str]:
    """Leave out the private attributes that no code of the user's mentions."""
    own = names_in(each for each in cls.__mro__ if is_user_code(each))
    return sorted(name for name in names if name[0] != "_" or name in own)


def without_caches(value: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: attributes[name] for name in _not_caches(type(value), tuple(attributes))}


def of_module(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    found = without_caches(module, compiled.without_internals(module, attributes))
    for name in MODULE_MEMBERS:
        found.pop(name, None)
        found |= attributes.get(name, {})
    # A buffer that is not persistent is a cache, as a rotary embedding's is.
    for name in attributes.get("_non_persistent_buffers_set", ()):
        found.pop(name, None)
    if "_handle" in attributes and fsdp.is_handle(type(attributes["_handle"])):
        found["_handle"] = attributes["_handle"]
    if "_is_fsdp_managed_module" in attributes and attributes.get("_parameters"):
        return {name: each for name, each in found.items() if not fsdp.is_flattened(each)}
    return found


@by_class
def is_plain_tensor(cls: Any) -> bool:
    return cls.__torch_dispatch__ is imported("torch").Tensor.__torch_dispatch__
