"""Reads and replaces the value at a fingerprint's path, in place wherever that can be done.

So whatever else holds a list, a tensor or a generator sees its new contents.
"""

from collections import deque
from typing import Any

import numpy

from raykeep.state import adapters
from raykeep.state.attributes import assign, attributes_of
from raykeep.state.styles import Style, style_of
from raykeep.state.transient import MODULE_MEMBERS
from raykeep.state.trees import Path
from raykeep.util.imported import imported

NOTHING: Any = object()


def _holder(owner: Any, name: Any) -> Any:
    """Return the table in which a module has this parameter, buffer or child, or else `owner`."""
    tables = map(vars(owner).get, MODULE_MEMBERS) if style_of(type(owner)) is Style.MODULE else ()
    return next((each for each in tables if each and name in each), owner)


def get(root: Any, path: Path) -> Any:
    """Return `NOTHING` if there is no such path."""
    value = root
    for name in path:
        value = _holder(value, name)
        if isinstance(value, dict):
            value = dict.get(value, name, NOTHING)
        elif isinstance(value, list | tuple | deque):
            value = value[name] if name in range(len(value)) else NOTHING
        else:
            value = attributes_of(value).get(name, NOTHING)
    return value


def put(root: Any, path: Path, new: Any) -> None:
    """With `NOTHING`, remove what is there."""
    name, old = path[-1], get(root, path)
    if old is new or _fill(old, new):
        return
    owner = _holder(get(root, path[:-1]), name)
    if isinstance(owner, tuple):
        members = [new if n == name else each for n, each in enumerate(owner)]
        put(root, path[:-1], tuple.__new__(type(owner), members))
    elif not isinstance(owner, dict | list | deque):
        object.__delattr__(owner, name) if new is NOTHING else assign(owner, {name: new})
    elif new is NOTHING:
        del owner[name]
    else:
        owner[name] = new


def _fill(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, and say whether that could be done."""
    if type(old) is not type(new):
        return False
    if style_of(type(old)) is Style.TENSOR:
        with imported("torch").no_grad():
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                old.copy_(new)
            else:
                old.data = new.data
        old.requires_grad_(new.requires_grad)
    elif type(old) is numpy.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype):
        if not old.flags.writeable:
            return False
        old[...] = new
    elif type(old) in (list, dict, set):
        old.clear()
        old.extend(new) if isinstance(old, list) else old.update(new)
    elif (adapter := adapters.for_generator(old)) and adapter.load_into:
        adapter.load_into(old, adapter.save(new))
    else:
        return False
    return True
