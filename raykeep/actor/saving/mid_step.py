"""Tells when a copy in the middle of a step would miss what a later call of that step may need.

At a step's end none of this matters: a checkpoint there has always had to do without it.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from raykeep.actor.process.user_object import UserObject
from raykeep.replay.records import Record, built_by
from raykeep.state import trees
from raykeep.state.attributes import ATOMS
from raykeep.state.capture import may_come_back
from raykeep.state.fingerprint import Taken
from raykeep.state.transient import transient_names
from raykeep.util.ownership import is_user_code


class MidStep:
    def __init__(self, user_object: UserObject) -> None:
        self._user_object = user_object
        self.begin_a_step()

    def begin_a_step(self) -> None:
        self._transients = _transients(self._user_object.actor)

    def would_miss_something(self, taken: Taken, setups: Iterable[Record]) -> bool:
        user_object = self._user_object
        if taken.has_graph or _transients(user_object.actor) != self._transients:
            return True
        owners = {p: e for p, e in taken.self_saving.items() if hasattr(type(e), "state_dict")}
        changed = trees.differing(taken.fingerprint, built_by(setups)) if owners else []
        attributes = {
            next((path[: n + 1] for n in range(len(path)) if path[:n] in owners), ())
            for path in changed
        }
        return any(self._is_left_out(owners[each[:-1]], each[-1]) for each in attributes if each)

    def _is_left_out(self, owner: Any, name: Any) -> bool:
        """Say whether a check could not vouch for it, as for a scaler's stage or an engine."""
        if str(name).startswith("_") and not is_user_code(type(owner)):
            return True
        user_object = self._user_object
        return not may_come_back(user_object.actor, user_object.live_objects, owner, name)


def _transients(actor: Any) -> dict[str, tuple[int, int | None]]:
    """Describe the objects in transient attributes, so that a new one or a new member shows."""
    found = {name: getattr(actor, "__dict__", {}).get(name) for name in transient_names(actor)}
    return {
        name: (id(each), len(each) if isinstance(each, list | dict | set | deque) else None)
        for name, each in found.items()
        if type(each) not in ATOMS
    }
