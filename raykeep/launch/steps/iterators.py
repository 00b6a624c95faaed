"""Finds the generators and loaders' iterators beside a trainer, so that they can be read again.

No pickle can hold their place. Each is replaced by one that counts what it has given.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import GeneratorType
from typing import Any

from raykeep.driver.variables.graph import Limits
from raykeep.driver.variables.replayed import Replayed
from raykeep.state.attributes import attributes_of
from raykeep.state.surroundings import Surroundings
from raykeep.state.transient import Place
from raykeep.util.imported import imported
from raykeep.util.ownership import is_user_code

_DEEPEST, _MOST_MEMBERS = 4, 256
_Found = tuple[str, Any, Callable[[Any], object]]  # a path, its value, and what sets that


def follow(
    owner: Any, attributes: Mapping[str, Any], surroundings: Surroundings
) -> dict[str, Replayed]:
    """Replace those in these attributes and in the user's variables. Returns them by path."""
    roots: list[_Found] = [(n, each, Place(owner, n).set) for n, each in attributes.items()]
    roots += [(k, e, partial(surroundings.scopes.set, k)) for k, e in surroundings.roots().items()]
    followed: dict[int, Replayed] = {}
    by_path: dict[str, Replayed] = {}
    for path, value, put in [*_search(roots, {id(owner)})]:
        if id(value) not in followed:
            is_followed = isinstance(value, Replayed)  # since an earlier training
            followed[id(value)] = value if is_followed else Replayed(path, value, Limits(()), int)
        put(by_path.setdefault(path, followed[id(value)]))
    return by_path


def _search(layer: list[_Found], seen: set[int]) -> Iterator[_Found]:
    loaders = imported("torch.utils.data.dataloader")
    kinds = GeneratorType, Replayed, loaders._BaseDataLoaderIter
    for _ in range(_DEEPEST):
        yield from (each for each in layer if issubclass(type(each[1]), kinds))
        inner: list[_Found] = []
        for path, value, _ in layer:
            if id(value) not in seen:
                seen.add(id(value))
                members = islice(_members(value), _MOST_MEMBERS)
                inner += [(f"{path}.{n}", each, Place(value, n).set) for n, each in members]
        layer = inner


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if type(value) is dict:
        return ((name, each) for name, each in value.items() if type(name) is str)
    if type(value) is list:
        return enumerate(value)
    return iter(attributes_of(value).items() if is_user_code(type(value)) else ())
