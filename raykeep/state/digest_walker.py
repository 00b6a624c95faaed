"""Visits every member of an actor's kept state, and lists what a digest has to hash."""

import pickle
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy
import xxhash

from raykeep.checkpoint.arrays import ArraySource
from raykeep.checkpoint.manifest import SEGMENT
from raykeep.checkpoint.staging import Source
from raykeep.state import adapters, trees
from raykeep.state.attributes import ATOMS, attributes_of, has_own_state, may_be_saved
from raykeep.state.containers import SMALL, hash_if_plain
from raykeep.state.fingerprint import DEEPEST, LONGEST_TEXT, Walker, top_level
from raykeep.state.live_objects import LiveObjects
from raykeep.state.mappings import Mappings
from raykeep.state.styles import Style, has_native_state, held_aside, style_of
from raykeep.state.transient import transient_names
from raykeep.state.trees import Path
from raykeep.util.imported import imported
from raykeep.util.log import ignored
from raykeep.util.ownership import is_user_code

# A difference under LOOSE is in something that read-only calls may change, such as a cache.
STRICT, LOOSE = "digest", "loose"
_MOST_APART = 2048  # the tensors in a larger container share one entry
_OF_MODELS = Style.MODULE, Style.OPTIMIZER, Style.TENSOR, Style.ARRAY
_INTERNAL = "_", "ds_tensor", "grad_accum"  # the attributes of a tensor that are a library's
_REST = "..."  # ends the path of that entry


def hash_of(tree: Any) -> int:
    return xxhash.xxh3_64_intdigest(trees.encode(tree))


class DigestWalker(Walker):
    """It visits every member, and notes what the trees of a fingerprint leave out."""

    def __init__(self, actor: Any, live_objects: LiveObjects) -> None:
        super().__init__(actor, live_objects)
        self.plain: dict[Path, int | None] = {}  # hashes; None for what could not be read
        self.arrays: dict[Path, list[Source]] = defaultdict(list)
        self.learned: dict[Path, tuple[int, ...]] = {}  # with their shapes
        self._paths: dict[int, Path] = {}  # of the tensors
        self._optimizers: list[Any] = []
        self._mappings = Mappings()
        self._left_out = [name.split(".") for name in transient_names(actor)]
        self._tag = STRICT
        self._shared: Path | None = None  # the entry of the tensors in the present container
        self._is_hashed = False  # whether the present tree is part of one that gets an entry
        self._too_deep: deque[tuple[Any, bool]] = deque()
        self._loose: dict[Path, Any] = {}
        self._asides: dict[int, Any] = {}

    def walk(self, actor: Any, variables: dict[str, Any], cut_short: Collection[str]) -> None:
        """What is loose comes last, so that it cannot claim what is also reached otherwise."""
        own = top_level(actor)
        saved = self._saved(type(actor), own, ()) if has_own_state(actor) else own
        for name, value in (saved | variables).items():
            self._walk_from((name,), value, as_one=name in cut_short)
        self._tag = LOOSE
        while self._loose:
            self._walk_from(path := next(iter(self._loose)), self._loose.pop(path), as_one=True)

    def _walk_from(self, path: Path, value: Any, *, as_one: bool) -> None:
        """With `as_one`, all that is plain in it gets an entry."""
        self._left, self._is_hashed = 1 << 62, self._tag == LOOSE
        found = [self._tree(value, path)]
        learned, self._shared, self._is_hashed = self._learned, (*path, _REST), True
        while self._too_deep:
            value, self._learned = self._too_deep.popleft()
            found.append(self._tree(value, (path[0], len(found))))
        self._learned, self._shared, self._is_hashed = learned, None, False
        if as_one or len(found) > 1:
            self._noted(path, found)

    def _saved(self, cls: type, attributes: dict[str, Any], path: Path) -> dict[str, Any]:
        """Leave out what a `state_dict` does not mention. A model may be saved all the same."""
        saved = {name: each for name, each in attributes.items() if may_be_saved(cls, name)}
        others = ((name, each) for name, each in attributes.items() if name not in saved)
        self._loose |= {
            (*path, n): each for n, each in others if style_of(type(each)) in _OF_MODELS
        }
        return saved

    def moments(self) -> dict[Path, Path | None]:
        paths = self._paths
        found: dict[Path, Path | None] = {p: p[:-1] for p in self.learned if p[-1] == trees.GRAD}
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                own = (id(each) for each in (state.values() if isinstance(state, dict) else ()))
                found |= {paths[each]: paths.get(id(parameter)) for each in own if each in paths}
        return found

    def _tree(self, value: Any, path: Path) -> Any:
        if type(value) in (str, bytes) and len(value) > LONGEST_TEXT:
            return self._noted(path, (trees.OPAQUE, hash_of(value)))
        if len(path) >= DEEPEST and type(value) not in ATOMS:
            self._too_deep.append((value, self._learned))
            return (trees.OPAQUE,)
        return super()._tree(value, path)

    def _noted(self, path: Path, tree: Any) -> Any:
        if not self._is_hashed:
            self.plain[(self._tag, *path)] = hash_of(tree)
        return tree

    def _hashed(self, path: Path, members: Sequence[tuple[Any, Any]]) -> Any:
        """Give these named members one entry for all that is plain in them."""
        before = self._shared, self._is_hashed
        if self._shared is None and len(members) > _MOST_APART and not self._learned:
            self._shared = (*path, _REST)
        self._is_hashed = True
        try:
            found = [self._tree(each, (*path, name)) for name, each in members]
        finally:
            self._shared, self._is_hashed = before
        return self._noted(path, (trees.OPAQUE, hash_of(found)))

    def _on_error(self, path: Path) -> None:
        self.plain[(LOOSE, *path)] = None

    def _attributes_at(self, value: Any, path: Path) -> dict[str, Any]:
        found = dict(sorted(self.attributes(value).items(), key=lambda item: str(item[0])))
        is_self_saving = style_of(cls := type(value)) is Style.SELF_SAVING
        return self._saved(cls, found, path) if is_self_saving else found

    def _look_into(self, value: Any, cls: Any, path: Path) -> Any:
        if cls is pickle.PickleBuffer:
            return self._of_array(numpy.frombuffer(value.raw(), numpy.uint8), path)
        aside = [each for each in held_aside(value, cls) if id(each) not in self._transient]
        if aside and id(value) not in self._asides:
            self._asides[id(value)] = value
            self._loose[(*path, "holds")] = aside
        has_adapter = adapters.registered_for(value) or adapters.for_generator(value)
        if has_native_state(cls) and not has_adapter and (parts := _pickled_parts(value)):
            self._seen[id(value)] = path, value
            return self._of_native(cls, parts, path)
        tree, style = super()._look_into(value, cls, path), style_of(cls)
        if style is Style.OPTIMIZER and isinstance(getattr(value, "state", None), dict):
            self._optimizers.append(value)
        elif style is Style.MODULE:
            for name in sorted(vars(value).get("_non_persistent_buffers_set", ())):
                if not any(name in self._omitted.get(id(e), ()) for e in (value, value._buffers)):
                    self._loose[(*path, name)] = value._buffers.get(name)
        return tree

    def _of_native(self, cls: type, parts: list[Any], path: Path) -> Any:
        """Its arrays are data. A library's other values may be settings, as a tokenizer's are."""
        above = (path[:n] for n in range(1, len(path)))
        owners = [type(self.self_saving[each]) for each in above if each in self.self_saving]
        owners += [cls] * (cls.__module__.partition(".")[0] not in sys.stdlib_module_names)
        key, tree = (*path, "pickled"), self._hashed((*path, "pickled"), list(enumerate(parts)))
        if (STRICT, *key) in self.plain and not all(map(is_user_code, owners)):
            self.plain[(LOOSE, *key)] = self.plain.pop((STRICT, *key))
            return None
        return tree

    def _of_container(self, value: Any, path: Path) -> Any:
        if len(value) <= SMALL or isinstance(value, bytearray):
            return super()._of_container(value, path)
        if isinstance(value, set | frozenset):
            found = sorted(trees.encode(self._tree(each, (*path, "#"))) for each in value)
            return self._noted(path, (trees.OPAQUE, hash_of(found)))
        keys = list(value) if isinstance(value, dict) else []
        members = list(dict.values(value) if keys else value)
        if left_out := self._omitted.get(id(value)):
            names = keys or range(len(members))
            members = [None if n in left_out else e for n, e in zip(names, members, strict=True)]
        # The two ways give other hashes, so the choice must not depend on the rest of the state.
        is_whole = not any(e[0] == path[0] and len(e) > len(path) + 1 for e in self._left_out)
        if is_whole and (plain := hash_if_plain((keys, members))):
            return self._noted(path, (trees.OPAQUE, plain))
        numbered = [*((f"key {n}", each) for n, each in enumerate(keys)), *enumerate(members)]
        return self._hashed(path, numbered)

    def _of_array(self, array: Any, path: Path) -> Any:
        if array.dtype.hasobject:
            return self._hashed(path, list(enumerate(array.reshape(-1).tolist())))
        if isinstance(array, numpy.ma.MaskedArray):
            self._add_array((*path, "mask"), numpy.ma.getmaskarray(array))
        return super()._of_array(array, path)

    def _of_tensor(self, tensor: Any, path: Path) -> Any:
        self._paths[id(tensor)] = path
        if tensor.requires_grad and tensor.is_leaf:
            self._noted((*path, "requires_grad"), True)
        own = attributes_of(tensor).items() if vars(tensor) else ()
        self._loose |= {(*path, name): each for name, each in own if not name.startswith(_INTERNAL)}
        if (tree := super()._of_tensor(tensor, path)) is not None or tensor.is_meta:
            return tree
        if not hasattr(tensor, "__tensor_flatten__"):  # which names a subclass's own tensors
            self._on_error(path)
            return None
        return self._hashed(path, [(n, getattr(tensor, n)) for n in tensor.__tensor_flatten__()[0]])

    def _add_array(self, path: Path, array: Any) -> None:
        if array.nbytes and not self._mappings.is_read_only(array, larger_than=SEGMENT):
            once = tuple(slice(None if stride else 1) for stride in array.strides)
            self._add(path, ArraySource(numpy.asarray(array)[(*once, ...)]))

    def _add_tensor(self, path: Path, tensor: Any) -> None:
        from raykeep.checkpoint.tensors import TensorSource, why_not_stageable

        if why_not_stageable(tensor):
            self._hashed(path, list(enumerate(_dense_parts(tensor))))
        elif tensor.numel() and tensor.untyped_storage().nbytes():  # FSDP frees some
            if 0 in tensor.stride():  # an expanded dimension has one element's memory
                tensor = tensor[tuple(slice(None if each else 1) for each in tensor.stride())]
            if not self._mappings.is_read_only(tensor, larger_than=SEGMENT):
                self._add(path, TensorSource(tensor))

    def _add(self, path: Path, source: Source) -> None:
        self.arrays[(self._tag, *(self._shared or path))].append(source)
        if self._learned:
            self.learned[path] = source.shape


def _pickled_parts(value: Any) -> list[Any] | None:
    """Return what pickle would store of an object. None if no checkpoint can hold it whole."""
    try:
        reduced = value.__reduce_ex__(5)
    except Exception as error:
        ignored(error)
        return None
    if isinstance(reduced, str):
        return [reduced]
    if reduced[0] is iter and type(reduced[1][0]) is list:  # what is left, as for a dict's
        return [reduced[1][0][(*reduced, 0)[2] :]]
    return [*reduced[1:3], *(list(each or ()) for each in reduced[3:5])]


def _dense_parts(tensor: Any) -> list[Any]:
    """Return the ordinary tensors that a sparse, nested or quantized one consists of."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.int_repr(), tensor.dequantize()]
    torch = imported("torch")
    if tensor.layout == torch.strided:
        return [tensor.detach().contiguous().view(torch.uint8)]
    sparse = tensor.detach().to_sparse_coo().coalesce()
    return [sparse.indices(), sparse.values()]
