"""Notes what a setup call is given and how it builds, for a later launch to compare with."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import xxhash

from raykeep import context
from raykeep.calls.serialization import Packed, pack, unpack
from raykeep.change.values import Changed, changed_so_far
from raykeep.change.whole import Description, Part, describe_value, parts_of
from raykeep.checkpoint.scanner import Scanner
from raykeep.state import trees
from raykeep.state.fingerprint import Walker
from raykeep.state.live_objects import LiveObjects
from raykeep.state.scopes import is_code
from raykeep.state.surroundings import Surroundings
from raykeep.state.trees import Fingerprint, Path
from raykeep.util.log import ignoring

_OF_RAYKEEP = re.compile(rb"raykeep\.(?!stored_names)")  # a module that a later release may move
LARGEST_STORED = 256 << 10  # of an argument of `__init__`, which no record otherwise holds


class SetupNotes(TypedDict):
    """A setup call's `Record.built`."""

    arguments: dict[str, tuple[Fingerprint | None, Fingerprint | None]]  # digests and details
    values: dict[str, bytes]  # the pickles of `__init__`'s small arguments
    details: Fingerprint  # of the state after it
    variables: dict[str, int]  # a hash of each global and the like, after it
    chance: list[str]  # what it has taken in that no launch repeats; only a resume watches for it
    settings: Changed  # the run's, under which it was made


class ArgumentHashes(NamedTuple):
    """Of an actor's setup calls: those that the run has stored, and the resumed script's."""

    old: dict[Path, int]
    new: dict[Path, int]


def by_name(method: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, with the defaults. Empty if the call is going to fail."""
    with ignoring(TypeError, ValueError):
        bound = inspect.signature(method).bind(*args, **kwargs)
        bound.apply_defaults()
        kinds = bound.signature.parameters.items()
        starred = [name for name, each in kinds if each.kind is each.VAR_KEYWORD]
        named = dict(bound.arguments)
        rest: dict[str, Any] = named.pop(starred[0]) if starred else {}
        return named | rest
    return {}


def noted(
    arguments: Mapping[str, Any], scanner: Scanner, *, size: float | None
) -> tuple[dict[str, Fingerprint], SetupNotes]:
    """Return a record's `given` and `built`. `size` is that of all of `__init__`'s arguments."""
    found = {name: describe_value(name, value, scanner) for name, value in arguments.items()}
    values = {}
    for name, value in arguments.items() if size is not None else ():
        if not found[name].digest or (size or 0) <= LARGEST_STORED:
            with ignoring(Exception):  # `on_change` then goes without it
                packed = pack(value)
                is_lasting = not packed.outside and not _OF_RAYKEEP.search(packed.data)
                if is_lasting and len(packed.data) <= LARGEST_STORED:
                    values[name] = packed.data
    rest = {name: (each.digest, each.details) for name, each in found.items()}
    launch = context.current_launch()
    settings = changed_so_far(launch.settings, launch.changes) if launch else {}
    notes = SetupNotes(
        arguments=rest, values=values, details={}, variables={}, chance=[], settings=settings
    )
    return {name: each.fingerprint for name, each in found.items()}, notes


def variable_hashes(surroundings: Surroundings) -> dict[str, int]:
    """Hash the variables outside an actor, which join its fingerprint only once they change."""
    found = (item for scope in surroundings.scopes.all() for item in scope.variables().items())
    values = {key: each for key, each in found if not is_code(each)}
    hashed = {key: xxhash.xxh3_64() for key in values}
    for path, data in Walker(object(), LiveObjects(hold=False)).of_all(values).items():
        hashed[path[0] or path[1]].update(data)
    return {key: each.intdigest() for key, each in hashed.items()}


def described(given: Mapping[str, Fingerprint] | None, built: Any) -> dict[str, Description]:
    """Undo `noted`. Either may be None, if it was not recorded."""
    rest = built["arguments"] if built else {}
    return {name: Description(each, *rest.get(name, ())) for name, each in (given or {}).items()}


def hashes(call: str, argument: Description) -> dict[Path, int]:
    """Hash each part of an argument by itself. The order of a dict's keys counts too."""
    found: dict[Path, int] = {}

    def add(part: Part, path: Path) -> None:
        own = part.form, list(part.members or ()), sorted(part.hashes.items(), key=repr)
        found[path] = xxhash.xxh3_64_intdigest(ascii(own).encode())
        for name, member in (part.members or {}).items():
            add(member, (*path, name))

    for name, part in (parts_of(argument).members or {}).items():
        add(part, (call, name))
    return found


def stored_values(given: Mapping[str, Fingerprint] | None, built: Any) -> dict[str, Any]:
    """Return those of a call's arguments that its record can give back without `arguments`."""
    values = {}
    for name, each in (given or {}).items():
        with ignoring(Exception):  # it is not plain, or its class has gone
            if built and name in built["values"]:
                values[name] = unpack(Packed(built["values"][name]))
            else:
                values[name] = _plain_value(trees.tree_of(each, name))
    return values


def _plain_value(tree: Any) -> Any:
    if type(tree) is not tuple:
        return tree
    if (node := trees.node(tree)) is None or node.summary is not None:
        raise ValueError("a fingerprint has only a part of it")
    members = list(map(_plain_value, node.members))
    if node.type == "dict":
        return dict(zip(map(_plain_value, node.keys or ()), members, strict=True))
    return {"list": list, "tuple": tuple, "set": set}[node.type](members)
