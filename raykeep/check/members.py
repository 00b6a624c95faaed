"""Describes containers, arrays and tensors, by a sample of the members of a large one."""

import marshal
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy

from raykeep.check.look import ATOMS, OPAQUE, Kind, Look, Slots, dict_of, is_variable, local_part
from raykeep.util.imported import imported
from raykeep.util.log import ignoring
from raykeep.util.ownership import (
    is_a_namespace,
    module_of,
)

_WHOLE, ENDS, _LONGEST_HASHED, _ELEMENTS = 512, 64, 100_000, 256


def _chosen(size: int) -> list[int]:
    return sorted({*range(ENDS), *range(0, size, size // ENDS), *range(size - ENDS, size)})


def _summary(*columns: Any) -> int | None:
    """Hash the numbers and text among a large container's members."""
    if len(columns[0]) > _LONGEST_HASHED:
        return None
    atoms = [[each if type(each) in ATOMS else None for each in column] for column in columns]
    return hash(marshal.dumps(atoms, 2))


def _of_sequence(value: Any) -> Look:
    base = next(each for each in (list, tuple, deque) if isinstance(value, each))
    members = value if type(value) is base is not deque else list(base.__iter__(value))
    if (size := len(members)) <= _WHOLE:
        return Look(Kind.CONTAINER, size, dict(enumerate(members)))
    kinds = dict(zip(map(type, members), range(_LONGEST_HASHED), strict=False))  # one of each
    chosen = sorted({*_chosen(size), *kinds.values()})
    return Look(Kind.CONTAINER, (size, _summary(members)), {n: members[n] for n in chosen})


def _of_dict(value: Any) -> Look:
    if type(value) is dict and "__builtins__" in value and "__name__" in value:
        found = {name: each for name, each in value.items() if is_variable(name)}
        return Look(Kind.SCOPE, value["__name__"], found)
    if is_a_namespace(value):
        return OPAQUE
    size = dict.__len__(value)
    # An `OrderedDict` has an order of its own.
    keys = list(value) if type(value).__module__ == "collections" else list(dict.keys(value))
    own: Any = None
    if size > _WHOLE:
        own, keys = _summary(keys, dict.values(value)), [keys[n] for n in _chosen(size)]
    slots: Slots = {}
    for n, key in enumerate(keys):
        member = dict.__getitem__(value, key)
        # The number of a hook depends on the process.
        if type(key) is str or (type(key) in ATOMS and key == key and not callable(member)):
            slots[key] = member
        else:
            slots |= {f"<{n}>": member} | ({} if type(key) is int else {f"<key {n}>": key})
    return Look(Kind.CONTAINER, (size, own, tuple(slots)), slots)


def _of_set(value: Any) -> Look:
    members = list(value) if len(value) <= _LONGEST_HASHED else []
    atoms = frozenset(each for each in members if type(each) in ATOMS and each == each)
    objects = islice(sorted((e for e in members if type(e) not in ATOMS), key=id), ENDS)
    slots = {f"<member {n}>": each for n, each in enumerate(objects)}
    return Look(Kind.CONTAINER, (len(value), atoms if len(atoms) <= _WHOLE else hash(atoms)), slots)


CONTAINERS: tuple[tuple[Any, Callable[[Any], Look]], ...] = (
    (dict, _of_dict),
    (list | tuple | deque, _of_sequence),
    (set | frozenset, _of_set),
)


def _sample(array: Any) -> bytes:
    return bytes(numpy.asarray(array).flat[:: array.size // _ELEMENTS | 1].tobytes())


def of_array(array: Any) -> Look:
    if array.dtype.hasobject:
        return _of_sequence(list(islice(array.flat, _LONGEST_HASHED)))
    own = {} if module_of(type(array)).startswith("numpy.") else dict(dict_of(array) or {})
    is_a_file = getattr(array, "mode", None) == "r"
    return Look(Kind.MEMORY, (array.dtype, array.shape, None if is_a_file else _sample(array)), own)


def bytes_of(tensor: Any) -> bytes:
    """It copies first: memory that NumPy has seen can never be resized, as FSDP must do."""
    copy = tensor.detach().to("cpu", copy=True).contiguous().reshape(-1)
    return bytes(copy.view(imported("torch").uint8).numpy().tobytes())


def of_tensor(tensor: Any) -> Look:
    from raykeep.checkpoint.tensors import await_transfers

    torch, local, sample, slots = imported("torch"), local_part(tensor), None, dict(vars(tensor))
    with ignoring(RuntimeError, TypeError, ValueError):  # it has no plain memory
        if (size := local.numel()) and local.untyped_storage().nbytes():
            await_transfers(local)
            step = size // _ELEMENTS | 1
            if local.is_contiguous():
                taken = local.detach().as_strided(((size - 1) // step + 1,), (step,))
            else:
                taken = local.detach().take(torch.arange(0, size, step).to(local.device))
            sample = hash(bytes_of(taken))
    slots.pop("_local_tensor", None)
    if tensor.is_leaf and tensor.requires_grad:
        slots |= {"requires_grad": True, "_backward_hooks": tensor._backward_hooks or None}
        slots["_post_accumulate_grad_hooks"] = tensor._post_accumulate_grad_hooks or None
    if tensor.is_leaf and tensor.grad is not None:
        slots["grad"] = tensor.grad
    slots = {name: each for name, each in slots.items() if each is not None}
    return Look(Kind.MEMORY, (tensor.dtype, tuple(tensor.shape), sample), slots)
