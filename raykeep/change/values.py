"""Defines `old` and `new`, which `on_change` is given."""

from collections.abc import Mapping, Sequence
from typing import Any

from raykeep.store.lineage import Change, undone


class Values(dict[str, Any]):
    """Settings by their dotted keys. The start of such a key gives the settings below it."""

    def __missing__(self, key: str) -> "Values":
        prefix = f"{key}."
        below = {name[len(prefix) :]: v for name, v in self.items() if name.startswith(prefix)}
        if not below:
            raise KeyError(key)
        return Values(below)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or any(n.startswith(f"{key}.") for n in self) else default


# The value of each setting that a run has ever changed, in a tuple that is empty if it is unset.
Changed = dict[str, tuple[Any, ...]]


def changed_so_far(now: Mapping[str, Any], changes: Sequence[Change]) -> Changed:
    keys = (key for each in changes for key in each.old | each.new)
    return {key: (now[key],) if key in now else () for key in keys}


class NewSettings:
    """The run's settings in this launch, and after the first `had` of the changes to them."""

    def __init__(
        self, now: Mapping[str, Any] | None = None, changes: Sequence[Change] = (), had: int = 0
    ) -> None:
        self._changes = changes
        self.new = dict(now or {})
        self.old = undone(self.new, changes[had:])

    def since(self, then: Changed) -> "NewSettings":
        """Compare with an actor's own record, as one that a launch never created is behind."""
        found = NewSettings(self.new, self._changes)
        found.old = {key: value for key, value in found.old.items() if key not in then}
        found.old |= {key: value for key, each in then.items() for value in each}
        return found

    def in_words(self) -> list[str]:
        keys = changed_so_far(self.new, self._changes)
        return [f"the new {k}" for k in keys if self.old.get(k, ...) != self.new.get(k, ...)]
