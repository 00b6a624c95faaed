"""Lists where each model's weights lie in an actor's blocks, since an export unpickles nothing."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from raykeep.checkpoint.flat_shards import flat_shards, has_flat_shards
from raykeep.checkpoint.model_notes import notes_on
from raykeep.state import fsdp
from raykeep.state.attributes import ATOMS, ObjectKind, attributes_of, kind_of
from raykeep.state.object_packer import ObjectIndex, ObjectPacker
from raykeep.util.log import ignoring


def list_models(state: Any, packer: ObjectPacker, index: ObjectIndex) -> dict[str, Any]:
    """Return the entries of a checkpoint's layout that `checkpoint.stored_models` reads."""
    handles = [value for _, value in index.live.values() if fsdp.is_handle(type(value))]
    tensors: list[tuple[Any, ...]] = []
    shards: list[tuple[Any, ...]] = []
    models: dict[str, Any] = {}
    for path, value in _near_the_top(state, (), index):
        if kind_of(value) is ObjectKind.TENSOR:
            tensors += [(path, *place)] if (place := packer.place_of(value)) else []
            continue
        with ignoring(Exception):  # a model that cannot be exported can still be saved
            if has_flat_shards(value):  # whose `state_dict` would gather them
                shards += [
                    (
                        (*path, name),
                        e.shape,
                        e.start,
                        packer.place_of(e.values) if len(e.values) else None,
                    )
                    for name, e in flat_shards(value, handles).items()
                ]
            else:
                tensors += [
                    ((*path, name), *place)
                    for name, each in value.state_dict(keep_vars=True).items()
                    if kind_of(each) is ObjectKind.TENSOR and (place := packer.place_of(each))
                ]
            models |= notes_on(value, ".".join(path), handles)
    cls = type(index.actor)
    name = f"{cls.__module__}.{cls.__qualname__}"
    return {"tensors": tensors, "shards": shards, "models": models, "class": name}


def _near_the_top(
    value: Any, path: tuple[str, ...], index: ObjectIndex, in_an_object: bool = False
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the modules near the top of the state, and the tensors that are in dicts there."""
    kind = kind_of(value)
    if kind is ObjectKind.MODULE or (kind is ObjectKind.TENSOR and not in_an_object):
        yield path, value
    elif kind in (None, ObjectKind.STATEFUL) and len(path) < 3:
        if callable(value) or isinstance(value, ModuleType):
            return
        is_a_dict, left_out = isinstance(value, dict), index.omitted.get(id(value), ())
        for key, member in list((value if is_a_dict else attributes_of(value)).items()):
            if isinstance(key, str) and type(member) not in ATOMS and key not in left_out:
                yield from _near_the_top(member, (*path, key), index, in_an_object or not is_a_dict)
