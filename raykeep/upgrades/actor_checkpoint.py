"""Lists the versions of an actor's checkpoint.

An upgrade takes the fields of the replay state, and the skeleton of the user's state. A skeleton
fills the actor's objects as it is unpickled, so its upgrade is put off until then.
"""

import io
import pickle
from typing import Any

from raykeep.stored_names import lookup
from raykeep.upgrades.journal import add_later_fields
from raykeep.util import pickling
from raykeep.util.formats import Format

Stored = tuple[dict[str, Any], Any]


def _checkpoint_7(stored: Stored) -> Stored:
    """Version 7 has another hash of the code, and lacks the slot for class attributes.

    An older version may have fewer fields in its records, and in the tuples of its skeleton.
    """
    fields, skeleton = stored
    add_later_fields([*fields["setups"].values(), *fields["latest"].values()])
    return fields, skeleton._replace(data=pickle.dumps(_Skeleton(skeleton.data)))


FORMAT: Format[Stored] = Format(
    "2 adds fingerprints, effects, hooks, class attributes and the hash of the code",
    "3 has large values and those of refs in arrays of their own",
    "4 has secrets by their names, and in its layout what an export needs",
    "5 adds digests",
    "6 adds the variables of modules and classes, and what a `state_dict` leaves out",
    _checkpoint_7,
    "8 has in its layout how FSDP1 has cut each parameter",
)


class _Skeleton:
    """Unpickles as the upgraded contents of an older skeleton."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._data,)


def _load(data: bytes) -> tuple[Any, ...]:
    """Version 1 has the first four fields. Up to 5, the seventh has the class's attributes."""
    stored: tuple[Any, ...] = _Unpickler(io.BytesIO(data)).load()
    added: tuple[Any, ...] = {}, None, {}, {}, None, {}
    *first, of_classes, variables, left_out, generators = stored + added[len(stored) - 4 :]
    cls = type(lookup("actor")())
    for name, value in of_classes.items():
        setattr(next((each for each in cls.__mro__ if name in vars(each)), cls), name, value)
    return *first, variables, left_out, generators


class _Unpickler(pickling.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return (lambda key: _adapted(lookup(key))) if found is lookup else _adapted(found)


def _adapted(found: Any) -> Any:
    """Have each function that sets an object's state be given that in today's shape."""
    if found is lookup("set_attributes"):
        return lambda value, state: found(value, (_members(value, state[0]), state[1]))
    if found is lookup("set_tensor"):
        return lambda value, state: found(value, (*state[:3], _members(value, state[3])))
    if found is lookup("set_own_state"):  # version 1 has one of the three, and up to 5 two
        return lambda value, state: found(value, (*state, *({}, None)[len(state) - 1 :]))
    return found


def _members(value: Any, stored: tuple[Any, ...]) -> Any:
    """Version 1 does not say what was removed. It meant each public name that it does not list."""
    members = lookup("members")(*stored)
    if members.present is None or members.removed is not None:
        return members
    absent = getattr(value, "__dict__", {}).keys() - {*members.present}
    return members._replace(present=None, removed=[n for n in absent if not n.startswith("_")])
