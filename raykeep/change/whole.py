"""Describes a state as one tree of parts, in which two equal parts are equal in every byte.

It joins a fingerprint, its digest, and the details that neither has: which function or class a
value is, and the private settings of torch's schedulers.
"""

import inspect
import marshal
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import xxhash

from raykeep.checkpoint.scanner import Scanner
from raykeep.state import digest, fingerprint, trees
from raykeep.state.attributes import ATOMS
from raykeep.state.digest import Entry
from raykeep.state.live_objects import LiveObjects
from raykeep.state.samples import ELEMENTS, Sample
from raykeep.state.trees import Fingerprint, Path
from raykeep.state.user_code import cells_of
from raykeep.util.imported import imported
from raykeep.util.ownership import is_user_code

_PRIVATE_SETTINGS = "_schedulers", "_milestones", "_schedule_phases", "_last_lr"
_NO_ATTRIBUTES = "pickled", "holds", "..."  # in the path of a digest's entry
_CACHES = ("_original_object_hash",)  # transformers', which each process salts anew


class Description(NamedTuple):
    """What is stored of a state. With no digest, only its samples are known."""

    fingerprint: Fingerprint
    digest: Fingerprint | None = None
    details: Fingerprint | None = None

    def sampled(self) -> "Description":
        return Description(self.fingerprint)


@dataclass
class Part:
    """A value. One that has `members` can be changed one member at a time."""

    form: bytes  # its tree, without those members
    members: "dict[Any, Part] | None" = None
    hashes: dict[Path, object] = field(default_factory=dict)  # of what else lies in it
    size: int = field(default=0, compare=False)  # the bytes of the tensors among those

    @property
    def tree(self) -> Any:
        return marshal.loads(self.form)

    @property
    def tag(self) -> str | None:
        """None for a number, a short text or None."""
        return tree[0] if type(tree := self.tree) is tuple else None

    @property
    def layout(self) -> object:
        """A tensor's type and shape. None for any other value."""
        sample: Any = self.hashes.get(("sample",))
        return sample and sample[:2]

    def at(self, path: Path) -> "Part":
        part = self
        for name in path:
            part = (part.members or {}).get(name, ABSENT)
        return part

    def all(self) -> Iterator["Part"]:
        yield self
        for member in (self.members or {}).values():
            yield from member.all()

    def is_like(self, other: "Part") -> bool:
        """Say whether the two differ in their members at most."""
        is_open = self.members is not None and other.members is not None
        return is_open and (self.form, self.hashes) == (other.form, other.hashes)


ABSENT = Part(trees.encode(trees.ABSENT))


def parts_of(description: Description) -> Part:
    """Return the part whose members are the state's attributes."""
    found, entries, details = description
    attributes = {key[0]: _part(marshal.loads(data)) for key, data in found.items() if len(key) < 2}
    root = Part(trees.encode((trees.OBJECT, "")), attributes)
    for path, data in (details or {}).items():
        if path[-1] in _PRIVATE_SETTINGS and (members := root.at(path[:-1]).members) is not None:
            members[path[-1]] = _part(marshal.loads(data))
    for path, data in (details or {}).items():
        if path[-1] not in _PRIVATE_SETTINGS:
            _add(root, path, "name", data)
    for key, data in found.items():
        if len(key) > 1:
            sample = Sample.decode(data)
            count = math.prod(sample.shape)
            size = count * len(sample.data) // max(min(count, ELEMENTS), 1)
            _add(root, key[1:], "sample", (*sample[:3], entries is None and sample.whole), size)
    for key, data in (entries or {}).items():
        # A model with too many objects for its tree has one entry for all its plain values.
        if len(key) > 2 or not _has_weights(root.at(key[1:])):
            _add(root, key[1:], key[0], Entry.decode(data)[:2])
    return root


def _has_weights(part: Part) -> bool:
    return part.tag == trees.OBJECT and "training" in (part.members or {})


def _part(tree: Any) -> Part:
    node = trees.node(tree)
    if node is None or node.summary is not None or node.tag in (trees.SET, trees.ADAPTED):
        return Part(trees.encode(tree))
    # The state of one of NumPy's generators is a dict, and means nothing in part.
    if any(type(key) is tuple or key == "bit_generator" for key in node.keys or ()):
        return Part(trees.encode(tree))
    length = len(node.members) if node.tag == trees.SEQUENCE else None
    members = {name: _part(each) for name, each in node.by_name().items() if name not in _CACHES}
    return Part(trees.encode((node.tag, node.type, length)), members)


def _add(root: Part, path: Path, kind: str, value: object, size: int = 0) -> None:
    """Put a hash into the innermost part on its path."""
    part = root
    while path and part.members is not None:
        if path[0] not in part.members:
            if part.tag != trees.OBJECT or path[0] in _NO_ATTRIBUTES:
                break
            part.members[path[0]] = Part(trees.encode((trees.OPAQUE,)))  # a buffer that is a cache
        part, path = part.members[path[0]], path[1:]
    if not (part.tag == trees.TENSOR and part.tree[1]):  # a mapped file has rules of its own
        part.hashes[(kind, *path)] = value
        part.size += size


def differences(one: Part, other: Part, path: Path = ()) -> Iterator[Path]:
    """Yield the innermost paths at which the two differ."""
    if one == other:
        return
    if not one.is_like(other):
        yield path
        return
    for name in {**(one.members or {}), **(other.members or {})}:
        yield from differences(one.at((name,)), other.at((name,)), (*path, name))


class Details(fingerprint.Walker):
    """Walks a state for what its fingerprint and its digest leave out."""

    def __init__(self, owner: Any, live_objects: LiveObjects) -> None:
        super().__init__(owner, live_objects)
        self.found: Fingerprint = {}
        self.of_all(fingerprint.top_level(owner))

    @property
    def objects(self) -> Mapping[int, tuple[Path, Any]]:
        """Each object that was met, by its id, with its first path."""
        return self._seen

    def _look_into(self, value: Any, cls: Any, path: Path) -> Any:
        if inspect.isroutine(value) or inspect.isclass(value) or cls is partial:
            self.found[path] = trees.encode(_identity(value, "lr_lambdas" in path))
        tree, torch = super()._look_into(value, cls, path), imported("torch")
        if torch and isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            for name in (each for each in _PRIVATE_SETTINGS if each in vars(value)):
                self.found[(*path, name)] = trees.encode(
                    self._tree(vars(value)[name], (*path, name))
                )
        return tree

    def _add_array(self, path: Path, array: Any) -> None:
        pass

    def _add_tensor(self, path: Path, tensor: Any) -> None:
        pass


def _identity(code: Any, is_a_schedule: bool) -> object:
    """Tell one function or class from another. A library's schedule has its length in a closure."""
    code = code.func if isinstance(code, partial) else code
    name = getattr(code, "__qualname__", type(code).__name__)
    if isinstance(code, FunctionType) and name.endswith("<lambda>") and is_user_code(code):
        constants = [each for each in code.__code__.co_consts if type(each) in ATOMS]
        return xxhash.xxh3_64_intdigest(code.__code__.co_code), code.__code__.co_names, constants
    if isinstance(code, FunctionType) and is_a_schedule and not is_user_code(code):
        return name, {n: each for n, each in cells_of(code).items() if type(each) in ATOMS}
    return name


def describe(owner: Any, live_objects: LiveObjects, scanner: Scanner) -> Description:
    """Describe an object's kept attributes."""
    taken = fingerprint.take(owner, live_objects)
    entries: Fingerprint = {}
    if taken.is_partial or any(len(key) > 1 for key in taken.fingerprint):
        entries = digest.take(
            owner, live_objects, scanner, {}, taken.cut_short, taken.fingerprint
        ).entries
    return Description(taken.fingerprint, entries, Details(owner, live_objects).found)


def describe_value(name: str, value: Any, scanner: Scanner) -> Description:
    """Describe what is no actor's attribute, such as an argument or a state dict."""
    return describe(SimpleNamespace(**{name: value}), LiveObjects(hold=False), scanner)
