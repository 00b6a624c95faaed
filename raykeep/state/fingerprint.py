"""Takes a fingerprint of an actor's kept state: its small plain values, and a sample of the rest.

It calls no `state_dict` and runs no collective, so any rank can take one after any call. Its cost
follows the number of objects, up to a bound, and not their size.
"""

import inspect
import io
import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import xxhash

from raykeep.checkpoint.sharded import is_dtensor
from raykeep.state import adapters, libraries, trees
from raykeep.state.attributes import (
    ATOMS,
    attributes_of,
    has_own_state,
    kept_attributes,
)
from raykeep.state.capture import notice_changes
from raykeep.state.containers import LONGEST_HASHED, SMALL_OF_ATOMS, chosen_members
from raykeep.state.graphs import is_spent
from raykeep.state.live_objects import LiveObjects
from raykeep.state.samples import Sampler, contents
from raykeep.state.styles import (
    Style,
    has_native_state,
    held_aside,
    is_plain_tensor,
    of_module,
    style_of,
    without_caches,
)
from raykeep.state.transient import MODULE_MEMBERS, omitted, transient_names
from raykeep.state.trees import Fingerprint, Path
from raykeep.util.imported import imported
from raykeep.util.log import ignored
from raykeep.util.ownership import is_a_namespace, is_user_code

_NUMBERS = ATOMS - {str, bytes}
# These are unpickled as the iterator of a list.
_AS_A_LISTS = {"dict_keyiterator", "dict_valueiterator", "dict_itemiterator", "set_iterator"}
LONGEST_TEXT = 16_000
MOST_OBJECTS, DEEPEST = 20_000, 40  # for each attribute


class Taken(NamedTuple):
    fingerprint: Fingerprint
    # The objects that decide for themselves what comes back, by path. () is the actor.
    self_saving: dict[Path, Any]
    shape: set[object]  # the attributes, and the types that were met
    is_partial: bool  # its trees leave something out, besides the elements of tensors
    has_graph: bool  # a tensor has an autograd graph that no backward pass has freed
    cut_short: set[str]  # the attributes that have too many objects for their trees


def take(actor: Any, live_objects: LiveObjects) -> Taken:
    walker = Walker(actor, live_objects)
    notice_changes(actor, live_objects, is_thorough=False)
    found = walker.of_all(roots(actor, live_objects))
    return Taken(
        found,
        walker.self_saving,
        walker.types,
        walker.is_partial,
        walker.has_graph,
        walker.cut_short,
    )


def of_value(name: str, value: Any) -> Fingerprint:
    """Take the fingerprint of something that is no actor's, such as an argument."""
    return Walker(object(), LiveObjects(hold=False)).of_all({name: value})


def samples_in(values: list[Any]) -> frozenset[object]:
    """Return the contents of the samples of the tensors in these values."""
    found = (of_value("", each).items() for each in values)
    return frozenset(contents(data) for each in found for key, data in each if len(key) > 1)


def roots(actor: Any, live_objects: LiveObjects) -> dict[str, Any]:
    """Return the kept attributes, and then the kept variables outside the actor."""
    return top_level(actor) | live_objects.variables()


def top_level(actor: Any) -> dict[str, Any]:
    kept = kept_attributes(actor)
    if style_of(type(actor)) is Style.MODULE:
        left_out = transient_names(actor)  # which may be among its children
        kept = {name: each for name, each in of_module(actor, kept).items() if name not in left_out}

    def order(name: str) -> tuple[bool, str]:
        """Models come first, so that a parameter is named for its model and not its optimizer."""
        return style_of(type(kept[name])) is not Style.MODULE, name

    return {name: kept[name] for name in sorted(kept, key=order)}


class Walker:
    """Makes the trees of one fingerprint."""

    def __init__(self, actor: Any, live_objects: LiveObjects) -> None:
        self._live_objects = live_objects
        self._seen: dict[int, tuple[Path, Any]] = {id(actor): ((), actor)}
        self._sampler = Sampler()
        self._left = MOST_OBJECTS
        self._learned = style_of(type(actor)) is Style.MODULE
        self._omitted: dict[int, set[Any]] = {}
        self._transient: set[int] = set()
        self._shards: dict[int, dict[str, Any]] | None = None
        if names := transient_names(actor):
            self._omitted, attributes = omitted(actor), attributes_of(actor)
            self._transient = {id(attributes.get(name)) for name in names}
        self.self_saving: dict[Path, Any] = {(): actor} if has_own_state(actor) else {}
        self.types: set[object] = set()
        self.is_partial = self.has_graph = False
        self.cut_short: set[str] = set()

    def of_all(self, values: Mapping[str, Any]) -> Fingerprint:
        found: Fingerprint = {}
        self.types.update(values)
        is_plain = all(type(value) in ATOMS for value in values.values())
        torch = None if is_plain else imported("torch")
        with torch.no_grad() if torch else nullcontext(), numpy.errstate(all="ignore"):
            for name, value in values.items():
                self._left = MOST_OBJECTS
                self._sampler.next_attribute()
                found[name,] = trees.encode(self._tree(value, (name,)))
            found |= self._sampler.finish()
        self.is_partial |= self._sampler.has_failed
        return found

    def _tree(self, value: Any, path: Path) -> Any:
        cls: Any = type(value)
        if cls in _NUMBERS:
            return value
        if cls is str or cls is bytes:
            if len(value) <= LONGEST_TEXT:
                return value
            self.is_partial = True
            spaced = value[:: len(value) // (1 << 20) + 1]
            return trees.OPAQUE, len(value), xxhash.xxh3_64_intdigest(trees.encode(spaced))
        if (seen := self._seen.get(id(value))) is not None:
            return trees.ALIAS, seen[0]
        self.types.add(cls)
        self._left -= 1
        if self._left > 0 and len(path) < DEEPEST:
            try:
                if (tree := self._look_into(value, cls, path)) is not None:
                    return tree
            except Exception as error:  # a thread has changed it, or its class is peculiar
                ignored(error)
                self._on_error(path)
        else:
            self.is_partial = True
            self.cut_short.add(path[0])
        return trees.OPAQUE, cls.__name__

    def _on_error(self, path: Path) -> None:
        self.is_partial = True

    def _look_into(self, value: Any, cls: Any, path: Path) -> Any:
        style = style_of(cls)
        if style is Style.TENSOR and not adapters.registered_for(
            value
        ):  # first, as most objects are
            self._seen[id(value)] = path, value
            return self._of_tensor(value, path)
        adapter = adapters.for_generator(value) if style is Style.SELF_SAVING else None
        if adapter := adapters.registered_for(value) or adapter:
            self._seen[id(value)] = path, value
            state = self._tree(adapter.save(value), (*path, 0))
            return trees.ADAPTED, cls.__name__, None, None, (state,)
        if style is Style.NAMED:
            return (
                trees.OPAQUE,
                cls.__name__,
                value.name if isinstance(value, Enum) else repr(value),
            )
        if style is Style.VALUE:
            pickler = pickle.Pickler(stream := io.BytesIO(), protocol=3)
            pickler.fast = True  # no memo, which would depend on which equal objects are one
            pickler.dump(value)
            return trees.VALUE, stream.getvalue()
        self.is_partial = self.is_partial or has_native_state(cls) or bool(held_aside(value, cls))
        if cls.__name__ in _AS_A_LISTS and cls.__module__ == "builtins":
            return trees.OPAQUE, "list_iterator"
        if style is Style.OPAQUE and not (cls is FunctionType and is_user_code(value)):
            return None
        if cls is dict and is_a_namespace(value):
            return None
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = path, value
        if style is Style.ARRAY:
            return self._of_array(value, path)
        if style is Style.CONTAINER:
            return self._of_container(value, path)
        if style is Style.SELF_SAVING:
            self.self_saving[path] = value
        learned = self._learned
        self._learned |= style in (Style.MODULE, Style.OPTIMIZER)
        attributes = self._attributes_at(value, path)
        members = self._members(attributes, attributes.values(), path)
        self._learned = learned
        return trees.OBJECT, cls.__name__, None, tuple(attributes), members

    def _attributes_at(self, value: Any, path: Path) -> dict[str, Any]:
        return self.attributes(value)

    def attributes(self, value: Any) -> dict[str, Any]:
        """Return the attributes of an object that its tree has, in their order there."""
        style, left_out = style_of(type(value)), self._omitted.get(id(value))
        if style is Style.MODULE:
            own = libraries.without_internals(value, vars(value))
            found = of_module(value, own) | self._swapped_out(value)
            self.is_partial |= bool(own.get("_non_persistent_buffers_set"))
            # What is left out of the tree still counts for the shape.
            hooks = len(own.get("_forward_hooks", ())) + len(own.get("_forward_pre_hooks", ()))
            self.types.add((type(value), len(own), hooks))
            tables = (vars(value)[name] for name in MODULE_MEMBERS)
            for table in tables if self._omitted else ():
                left_out = (left_out or set()) | self._omitted.get(id(table), set())
        elif style is Style.OPTIMIZER:
            found = without_caches(value, libraries.without_internals(value, vars(value)))
        elif inspect.isfunction(value):
            found = {n: v for n, v in attributes_of(value).items() if id(v) not in self._transient}
        else:
            found = dict(sorted(attributes_of(value).items()))
        return {n: each for n, each in found.items() if n not in left_out} if left_out else found

    def _swapped_out(self, module: Any) -> dict[str, Any]:
        """Return a module's shards in whose place FSDP has left a gathered copy."""
        if not imported("torch.distributed.fsdp") or not module._parameters:
            return {}
        if self._shards is None:
            self._shards = self._live_objects.shards_by_module()
        shards = self._shards.get(id(module), {}).items()
        return {n: each for n, each in shards if not is_dtensor(module._parameters.get(n))}

    def _members(self, names: Any, members: Any, path: Path) -> tuple[Any, ...]:
        pairs, tree = zip(names, members, strict=True), self._tree
        return tuple([m if type(m) in _NUMBERS else tree(m, (*path, n)) for n, m in pairs])

    def _of_container(self, value: Any, path: Path) -> Any:
        name = type(value).__name__
        if isinstance(value, bytearray):
            return self._of_array(numpy.frombuffer(value, numpy.uint8), path)
        if isinstance(value, set | frozenset):
            if len(value) > LONGEST_HASHED:
                self.is_partial = True
                return trees.OPAQUE, name, len(value)
            members = sorted((self._tree(each, (*path, "#")) for each in value), key=trees.encode)
            if len(value) > SMALL_OF_ATOMS:
                return trees.OPAQUE, name, xxhash.xxh3_64_intdigest(trees.encode(members))
            return trees.SET, name, None, None, tuple(members)
        summary, keys, members = chosen_members(value)
        self.is_partial |= summary is not None
        names: Any = range(len(members))
        if left_out := self._omitted.get(id(value)):
            pairs = zip(keys or names, members, strict=True)
            members = [None if key in left_out else each for key, each in pairs]
        if keys is None:
            return trees.SEQUENCE, name, summary, None, self._members(names, members, path)
        stored = self._members(names, keys, (*path, "#"))
        inner = self._members(trees.names_of(stored), members, path)
        return trees.MAPPING, name, summary, stored, inner

    def _of_array(self, array: Any, path: Path) -> Any:
        self.is_partial |= array.dtype.hasobject or isinstance(array, numpy.ma.MaskedArray)
        if array.dtype.hasobject:
            return trees.OPAQUE, "ndarray", array.shape
        root = array
        while isinstance(root.base, numpy.ndarray):
            root = root.base
        mode = root.mode if isinstance(root, numpy.memmap) else None
        if mode in ("r+", "w+"):
            self.types.add(root.filename)  # so that a new file is captured, and then watched
        if mode != "r":  # the file of a read-only map is not kept
            self._add_array(path, array)
        return trees.TENSOR, "" if mode in (None, "c") else str(root.filename)

    def _of_tensor(self, tensor: Any, path: Path) -> Any:
        if is_plain_tensor(type(tensor)):
            local = libraries.own_shard(tensor)
        else:
            local = getattr(tensor, "_local_tensor", None)
        if local is None or not is_plain_tensor(type(local)) or local.is_meta:
            self.is_partial = True
            return None
        self._add_tensor(path, local)
        if not tensor.is_leaf:
            self.has_graph = self.has_graph or not is_spent(tensor.grad_fn)
        elif tensor.grad is not None:
            self._of_tensor(tensor.grad, (*path, trees.GRAD))  # a sample, and no part of the tree
        return trees.TENSOR, ""

    def _add_array(self, path: Path, array: Any) -> None:
        self._sampler.add_array(path, array, self._learned)

    def _add_tensor(self, path: Path, tensor: Any) -> None:
        self._sampler.add_tensor(path, tensor, self._learned)
