"""Decides which steps' snapshots are kept for long, and removes those that are not needed."""

import json
import re
from collections.abc import Collection

from raykeep.driver.launch.claim import Claim
from raykeep.errors import RaykeepError
from raykeep.options import Snapshots, direction
from raykeep.rules.health import StepLog
from raykeep.store import snapshots
from raykeep.store.mark import Mark, Tags
from raykeep.store.metrics import number
from raykeep.store.snapshots import BEST
from raykeep.util.log import ignoring

MOST_NAMES = 16


class KeptSnapshots:
    """`marks` are those that are stored, newest first, as of the last `prune`."""

    def __init__(self, claim: Claim, options: Snapshots, keep: int) -> None:
        self._claim = claim
        self._options = options
        self._keep = keep
        self.marks: list[Mark] = []
        self._unsaved: dict[int, Mark] = {}  # by step

    def load(self) -> None:
        self.marks = snapshots.needed(self._claim.folder, self._keep)

    def resume(self, step: int) -> None:
        """Take up the earlier snapshots that the last launch did not finish, to report them."""
        folder = self._claim.folder
        earlier = (each for each in snapshots.newest_first(folder) if each.step < step)
        self._unsaved = {e.step: e for e in earlier if not snapshots.is_whole(folder, e)}
        self._warn_of_a_reversed_best(step)

    def _warn_of_a_reversed_best(self, step: int) -> None:
        """Say so if `best` was chosen in the other direction. The next better step replaces it."""
        folder, metric = self._claim.folder, self._options.best
        if metric is None:
            return
        holder = snapshots.holders([*snapshots.whole(folder)]).get(BEST)
        if holder is None or (record := holder.tags.scores.get(metric)) is None:
            return
        sign, values = direction(metric, self._options.mode), {holder.step: record}
        with ignoring(FileNotFoundError, ValueError), folder.metrics.open("rb") as file:
            for row in map(json.loads, file):
                if row["step"] < step and (value := number(row.get(metric))) is not None:
                    values[row["step"] + 1] = value
        best = max(values, key=lambda each: sign * values[each])
        if sign * record == min(sign * each for each in values.values()) < sign * values[best]:
            text = (
                f"the snapshot {BEST!r}, of step {holder.step}, has the worst {metric} so far, "
                f"{record:.4g}; the best was {values[best]:.4g}, at step {best}. From now on the "
                f"name goes to the step with the {'highest' if sign > 0 else 'lowest'} value"
            )
            self._claim.warn("snapshot", step, text)

    def require_name(self, name: object, others: Collection[str]) -> None:
        """Refuse a name that `--step` cannot take, or one too many with this step's `others`."""
        if not isinstance(name, str) or not re.fullmatch(r"(?!\d+$)\w[^\x00-\x1f]{0,99}", name):
            raise RaykeepError(
                f"a snapshot's name must be one short line, start with a letter or a digit, and "
                f"not be a number; {name!r} is not"
            )
        if name == BEST and self._options.best is not None:
            raise RaykeepError(f"snapshots.best gives the name {BEST!r}; choose another")
        if len(names := {*snapshots.holders(self.marks), *others, name} - {BEST}) > MOST_NAMES:
            raise RaykeepError(
                f"a run keeps at most {MOST_NAMES} named snapshots, so use a name again, or "
                f"snapshots.every; it has {', '.join(sorted(names - {name}))}"
            )

    def tags(self, step: int, log: StepLog, *, is_healthy: bool) -> Tags:
        """Return the tags of the snapshot at which `step` steps are finished."""
        options, names, scores = self._options, list(log.names), {}
        if (metric := options.best) and (value := number(log.row.get(metric))) is not None:
            holder, sign = snapshots.holders(self.marks).get(BEST), direction(metric, options.mode)
            record = holder.tags.scores.get(metric) if holder else None
            if is_healthy and (record is None or sign * value > sign * record):
                names, scores = [*names, BEST], {metric: value}
        is_periodic = options.every > 0 and step % options.every == 0
        return Tags(names, options.keep * is_periodic, scores)

    def add(self, mark: Mark) -> None:
        """Note a snapshot that has been begun."""
        self._unsaved[mark.step] = mark

    def prune(self, *, anyway: bool = False) -> None:
        """Remove the snapshots that one which has become whole has made unnecessary."""
        if not self._unsaved and not anyway:
            return
        folder = self._claim.folder
        unsaved = [each for each in self._unsaved.values() if not snapshots.is_whole(folder, each)]
        self.load()
        needed = {each.step for each in self.marks}
        for step in {*snapshots.stored_steps(folder)} - needed:
            self._claim.lease.remove(folder.snapshot(step))
        self._unsaved = {each.step: each for each in unsaved if each.step in needed}
        for each in (each for each in unsaved if each.tags and each.step not in needed):
            with_it = sorted([*self.marks, each], key=lambda mark: -mark.step)
            if each.step in snapshots.kept_steps(with_it, each):
                self.warn_of_loss(each)

    def warn_of_loss(self, mark: Mark) -> None:
        name = f" ({', '.join(mark.tags.names)})" * bool(mark.tags.names)
        text = f"the snapshot of step {mark.step}{name} is not kept, as a save did not finish"
        self._claim.warn("snapshot", mark.step, text)
