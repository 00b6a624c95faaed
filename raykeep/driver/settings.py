"""Compares a launch's settings with those of the run that it resumes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.redaction import without_credentials
from raykeep.store.folder import RunInfo
from raykeep.store.lineage import Change
from raykeep.store.mark import Mark
from raykeep.store.metrics import plain

Config = Mapping[str, Any] | None


def flat(config: Config, prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys with JSON values."""
    values: dict[str, Any] = {}
    for key, value in (config or {}).items():
        if isinstance(value, Mapping):
            values |= flat(value, f"{prefix}{key}.")
            continue
        try:
            values[f"{prefix}{key}"] = plain(value)
        except TypeError as error:
            raise RaykeepError(f"the config's {prefix}{key} cannot be stored: {error}") from error
    return values


@dataclass(frozen=True)
class Settings:
    """Flat settings. A key that either side of a comparison lacks has its default there."""

    config: dict[str, Any]
    defaults: dict[str, Any]
    changeable: Sequence[str]  # glob patterns of keys

    @classmethod
    def of(
        cls,
        config: Config,
        defaults: Config,
        allow_change: bool | Sequence[str],
        mirror: str | None = None,
    ) -> "Settings | None":
        """Take the arguments of `raykeep.start`. With no config, nothing is compared."""
        patterns = ["*"] * allow_change if isinstance(allow_change, bool) else allow_change
        is_list = isinstance(patterns, Sequence) and not isinstance(patterns, str)
        if not is_list or not all(isinstance(each, str) for each in patterns):
            raise RaykeepError(
                f"allow_change must be True, False or a list of keys, not {allow_change!r}"
            )
        if config is None:
            return None
        values = flat(config)
        if mirror is not None:
            values |= {key: without_credentials(v) for key, v in values.items() if v == mirror}
        return cls(values, flat(defaults), patterns)

    def _change_from(self, stored: dict[str, Any], step: int) -> Change | None:
        then, now = self.defaults | stored, self.defaults | self.config
        keys = sorted(key for key in then | now if then.get(key, ...) != now.get(key, ...))
        old, new = ({key: each[key] for key in keys if key in each} for each in (then, now))
        return Change(step, round(time.time(), 3), old, new) if keys else None

    def require_allowed(
        self, where: object, stored: dict[str, Any], instead: str = "run folder"
    ) -> None:
        if (change := self._change_from(stored, 0)) is None:
            return
        old, new = (
            {k: v for k, v in each.items() if not any(fnmatchcase(k, p) for p in self.changeable)}
            for each in (change.old, change.new)
        )
        if not old and not new:
            return
        advice = f"Put that back to resume it, or choose a new {instead}"
        if self.changeable:
            advice = f"The run's state cannot take that change. {advice}"
        else:
            advice += "; to change course on purpose, give --allow-change (allow_change=True)"
        refused = replace(change, old=old, new=new).describe()
        raise RaykeepError(f"{where} holds a run with another config: {refused}. {advice}")

    def applied_at(self, info: RunInfo, mark: Mark) -> RunInfo:
        """Return the record of a run that goes on from the mark with these settings."""
        info = info.after_changes(mark.changes)
        change = self._change_from(info.config, mark.step)
        # A new key is stored from now on, so that a later change of its default is noticed.
        config = self.config | info.config
        if change is None:
            return replace(info, config=config)
        config = {key: v for key, v in config.items() if key not in change.old} | change.new
        return replace(info, config=config, changes=[*info.changes, change])
