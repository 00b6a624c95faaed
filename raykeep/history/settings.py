"""Compares a launch's settings with those of the run that it resumes."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from raykeep.errors import RaykeepError
from raykeep.redaction import known
from raykeep.redaction.hiding import stored_settings
from raykeep.redaction.recognising import HIDDEN
from raykeep.store.folder import RunInfo
from raykeep.store.lineage import Change
from raykeep.store.mark import Mark
from raykeep.store.metrics import plain
from raykeep.upgrades import code_hashes
from raykeep.util.source_hash import SourceHash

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

    config: dict[str, Any]  # as it is stored, without its secrets
    defaults: dict[str, Any]
    changeable: Sequence[str]  # glob patterns of keys
    record_only: Sequence[str]  # keys
    given: dict[str, Any] = field(repr=False)
    code: dict[str, SourceHash] = field(default_factory=dict)  # the settings that are such hashes

    @classmethod
    def of(
        cls,
        config: Config,
        defaults: Config,
        allow_change: bool | Sequence[str],
        record_only: Sequence[str] = (),
    ) -> "Settings | None":
        """Take the arguments of `raykeep.start`. With no config, nothing is compared."""
        patterns = ["*"] * allow_change if isinstance(allow_change, bool) else allow_change
        is_list = isinstance(patterns, Sequence) and not isinstance(patterns, str)
        if not is_list or not all(isinstance(each, str) for each in patterns):
            raise RaykeepError(
                f"allow_change must be True, False or a list of keys, not {allow_change!r}"
            )
        if isinstance(record_only, str):
            raise RaykeepError(f"record_only must be a list of keys, not {record_only!r}")
        if config is None:
            return None
        known.learn(given := flat(config))
        stored = stored_settings(given), stored_settings(flat(defaults))
        code = {key: each for key, each in given.items() if isinstance(each, SourceHash)}
        return cls(*stored, patterns, record_only, given, code).spelt_as_in()

    def spelt_as_in(self, *stored: Mapping[str, Any]) -> "Settings":
        """Give each hash of code the value that these settings have for that same code, if any."""
        values = {}
        for key, now in self.code.items():
            earlier = code_hashes.of_sources(now.trees) if stored else None
            found = (str(each[key]) for each in stored if key in each)
            values[key] = next((e for e in found if now.is_like(e) or e == earlier), str(now))
        config, defaults, given = (
            {key: values.get(key, value) for key, value in each.items()}
            for each in (self.config, self.defaults, self.given)
        )
        return replace(self, config=config, defaults=defaults, given=given)

    def for_the_state(self, change: Change) -> Change:
        """Return the part of a change that kept state may hold copies of, with its real values."""
        old, new = (
            {key: value for key, value in each.items() if key not in self.record_only}
            for each in (change.old, change.new)
        )
        real = {key: self.given[key] for key in new if self.config.get(key, ...) == new[key]}
        return replace(change, old=old, new=new | real)

    def _change_from(self, stored: dict[str, Any], step: int) -> Change | None:
        then, now = self.defaults | self._without_secrets(stored), self.defaults | self.config
        differing = (key for key in then | now if then.get(key, ...) != now.get(key, ...))
        keys = sorted(key for key in differing if HIDDEN not in (then.get(key), now.get(key)))
        old, new = ({key: each[key] for key in keys if key in each} for each in (then, now))
        return Change(step, round(time.time(), 3), old, new) if keys else None

    def _without_secrets(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Hide too what only this launch can tell is a secret."""
        secrets = {key: HIDDEN for key in stored if self.config.get(key) == HIDDEN}
        return stored_settings(stored) | secrets

    def require_allowed(
        self, where: object, stored: dict[str, Any], instead: str = "run folder"
    ) -> None:
        if (change := self.spelt_as_in(stored)._change_from(stored, 0)) is None:
            return
        free = *self.changeable, *self.record_only
        old, new = (
            {k: v for k, v in each.items() if not any(fnmatchcase(k, p) for p in free)}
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
        config = self.config | self._without_secrets(info.config)
        if change is None:
            return replace(info, config=config)
        config = {key: v for key, v in config.items() if key not in change.old} | change.new
        return replace(info, config=config, changes=[*info.changes, change])
