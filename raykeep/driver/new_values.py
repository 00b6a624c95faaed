"""Gives the driver's kept objects the values of changed settings, or refuses the change.

A stored state would otherwise put back what it copied from the old settings, such as a rate. The
objects that the script has just built show where those copies are.
"""

from collections.abc import Sequence
from typing import Any

from raykeep.errors import Refused
from raykeep.state.schedules import FOLLOWERS, rescaled
from raykeep.store.lineage import Change


def with_new_values(stored: Any, built: Any, changes: Sequence[Change], path: str) -> Any:
    """Return the `stored` state dict, with each new setting where the `built` one has it."""
    if isinstance(stored, dict) and isinstance(built, dict):
        following = {own: base for base, own in FOLLOWERS.items() if {own, base} <= stored.keys()}
        before = {base: stored[base] for base in following.values()}
        for key in (stored.keys() & built.keys()) - following.keys():
            stored[key] = with_new_values(stored[key], built[key], changes, f"{path}.{key}")
        for own, base in following.items():
            stored[own] = rescaled(stored[own], before[base], stored[base])
        return stored
    if type(stored) in (list, tuple) and type(built) is type(stored) and len(stored) == len(built):
        pairs = zip(stored, built, strict=True)
        return type(stored)(with_new_values(*pair, changes, path) for pair in pairs)
    if not _is_plain(stored) or not _is_plain(built) or stored == built:
        return stored
    name = path.rpartition(".")[2]
    for change in changes:
        for key, new in change.new.items():
            if _is_plain(new) and new == built and _is_no_coincidence(key, name, new):
                if stored != change.old.get(key):
                    raise Refused(
                        f"a resume would drop the new {key}: the run's own {path}, which is now "
                        f"{stored!r}, would replace it. Put it back, or set it inside the loop"
                    )
                return built
    return stored


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)


def _is_no_coincidence(key: str, name: str, value: object) -> bool:
    """A new counter is 0 too, so a whole number is a copy only under the setting's own name."""
    is_whole = isinstance(value, int | float) and value % 1 == 0
    return key.rpartition(".")[2] == name or (not is_whole and value != "")
