"""Acts on a run's health: warns of a divergence, and stops the run or has it rolled back."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from raykeep.driver.launch.claim import Claim
from raykeep.errors import TrainingDiverged
from raykeep.history.request import Request, write_request
from raykeep.options import Divergence
from raykeep.rules import health as rules
from raykeep.rules.health import StepLog
from raykeep.store import snapshots
from raykeep.store.lineage import DIVERGENCE, Rollback
from raykeep.store.mark import Health, Mark

_STEPS_BETWEEN_WARNINGS = 100  # as float16 overflows now and then


class DivergenceGuard:
    """Its `health` goes into each mark, so a resume judges as an undisturbed run would."""

    def __init__(self, claim: Claim, options: Divergence) -> None:
        self._claim = claim
        self._options = options
        self._warned_at = -_STEPS_BETWEEN_WARNINGS
        self._finite: set[str] = set()  # the keys that have had a value
        self._not_finite: Counter[str] = Counter()  # for how many steps each has had none since
        self.health = Health(healthy=0, metric=options.collapse)

    @property
    def _rollbacks(self) -> list[Rollback]:
        return [each for each in self._claim.info.rollbacks if each.by == DIVERGENCE]

    def skipped_steps(self) -> set[int]:
        return {step for each in self._rollbacks for step in each.skipped}

    def begin(self, first: int) -> None:
        self.health = replace(self.health, healthy=first)

    def resume(self, mark: Mark) -> None:
        health, whole = mark.health, {each.step for each in snapshots.whole(self._claim.folder)}
        if health.metric != self._options.collapse or mark.changes != len(self._claim.info.changes):
            health = replace(health, recent=[], peak=None, metric=self._options.collapse)
            if health.kind == rules.COLLAPSE:
                health = replace(health, trouble="", kind="", since=None)
        is_confirmed = any(each.step == mark.step for each in self._rollbacks)
        if is_confirmed or health.healthy not in whole:
            # It starts from here as a new run does from its first weights, unless in trouble.
            earlier = whole if health.since is None else {s for s in whole if s < health.since}
            health = replace(health, healthy=max(earlier, default=None), candidate=None)
        self.health = health

    def judge(self, step: int, log: StepLog, nan_weights: Mapping[str, str]) -> None:
        if not log.is_skipped:
            self.health = rules.after_step(self.health, self._options, step, log, nan_weights)
            self._warn_of_other_metrics(step, log)

    def confirm(self, known: list[Mark]) -> bool:
        """Promote the candidate if it is due, and say so. `known` are the run's snapshots."""
        health = self.health
        if not rules.awaits_its_save(health, self._options):
            return False
        found = (each for each in known if each.step == health.candidate)
        if is_whole := any(snapshots.is_whole(self._claim.folder, each) for each in found):
            self.health = replace(health, healthy=health.candidate, candidate=None)
        return is_whole

    def on_snapshot(self, step: int) -> None:
        if step != self.health.healthy:
            self.health = rules.after_snapshot(self.health, self._options, step)

    def act(self, finished: int, *, is_last: bool = False) -> None:
        """Warn, or raise if the trouble has lasted. Call it once the step is committed."""
        health, options = self.health, self._options
        if health.since is None:
            return
        may_go_back = len(self._rollbacks) < options.rollbacks and health.healthy is not None
        steps = finished - health.since
        if options.patience and (
            steps >= options.patience
            or health.kind == rules.COLLAPSE
            or (health.kind == rules.WEIGHTS and (may_go_back or is_last))
            or (may_go_back and is_last and steps > 1)
        ):
            raise self._roll_back(finished) if may_go_back else self._stop(finished)
        if finished - self._warned_at >= _STEPS_BETWEEN_WARNINGS and not is_last:
            self._warned_at = finished
            then = "is rolled back" if may_go_back else "stops"
            limit = f"; the run {then} if that lasts for {options.patience} steps"
            self._warn(finished, health.trouble + limit * bool(options.patience))

    def _what(self) -> str:
        return f"training has diverged since step {self.health.since}: {self.health.trouble}"

    def _stop(self, finished: int) -> TrainingDiverged:
        path, healthy, text = self._claim.folder.path, self.health.healthy, self._what()
        if used := len(self._rollbacks):
            text += f", after {used} of {self._options.rollbacks} rollbacks"
        self._warn(finished, f"{text}. The run stops")
        way = "No snapshot is known to be healthy"
        if healthy is not None:
            way = (
                f"`raykeep rollback {path}` goes back to step {healthy}, the last healthy snapshot"
            )
        return TrainingDiverged(f"{text}. {way}; --allow-change then takes other settings")

    def _roll_back(self, finished: int) -> TrainingDiverged:
        claim, healthy = self._claim, self.health.healthy
        assert healthy is not None
        skipped, what = self._to_skip(healthy, finished), self._what()
        request = Request(healthy, finished, time.time(), DIVERGENCE, claim.info.launch, what)
        write_request(claim.folder, replace(request, skipped=list(skipped)), claim.lease)
        steps = f"steps {skipped[0]} to {skipped[-1]}" if len(skipped) > 1 else f"step {skipped[0]}"
        plan = (
            f"goes back to its snapshot of step {healthy} and skips the batch of {steps} "
            f"(rollback {len(self._rollbacks) + 1} of {self._options.rollbacks})"
        )
        self._warn(finished, f"{what}. The run {plan}", steps_lost=finished - healthy)
        return TrainingDiverged(f"{what}. At its next launch the run {plan}")

    def _to_skip(self, healthy: int, finished: int) -> range:
        """Blame the first troubled step, and for a metric the update before it too."""
        since = self.health.since
        assert since is not None
        for each in self._rollbacks[-1:]:
            if each.step == healthy and since <= each.skipped[-1] + self._options.patience:
                return range(healthy, finished)  # that was not enough
        shows_at_once = self.health.kind == rules.WEIGHTS and since == finished - 1
        return range(max(since - (not shows_at_once), healthy), max(since, healthy) + 1)

    def _warn_of_other_metrics(self, step: int, log: StepLog) -> None:
        self._finite |= log.row.keys() - log.not_finite
        others = (log.not_finite & self._finite) - {*rules.watched(log.not_finite, self._options)}
        self._not_finite = Counter({key: self._not_finite[key] + 1 for key in others})
        steps = max(self._options.patience, 1)
        keys = sorted(key for key, count in self._not_finite.items() if count == steps)
        if keys and not self.health.trouble:  # which has a warning of its own
            names = ", ".join(keys[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
            has, it_is = ("has", "it is") if len(keys) == 1 else ("have", "they are")
            text = f"{names} {has} been NaN or infinite since step {step + 1 - steps}"
            self._warn(step + 1, f"{text}; {it_is} not in divergence.watch, so the run goes on")

    def _warn(self, finished: int, text: str, steps_lost: int = 0) -> None:
        self._claim.warn("divergence", finished - 1, text, steps_lost=steps_lost)
