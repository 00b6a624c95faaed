"""Runs the job once under a schedule of faults, and waits for the recovery from each."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.drill.faults import FaultInjector, Injection, NotPossible
from raykeep.drill.folder import Pause
from raykeep.drill.results import Baseline, differences, leftovers
from raykeep.drill.schedule import GOING_BACK, OF_THE_TIER, Fault
from raykeep.drill.trial import Ended, Stuck, Trial
from raykeep.probe.processes import is_running
from raykeep.store.folder import JOB
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.store.states import ActorState, IncidentOutcome
from raykeep.util.log import ignoring

_LEAST_TIMEOUT, _TIMES_BASELINE = 120.0, 5


@dataclass
class FaultResult:
    fault: Fault
    true_cause: str = ""
    causes: list[str] = field(default_factory=list)
    seconds_lost: float = 0.0
    verdict: str = "unfinished"  # or "right", "wrong", "undecided", "no harm" or "skipped"
    note: str = ""


@dataclass
class Round:
    seed: int
    results: list[FaultResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def judged(
    fault: Fault, injection: Injection, incidents: Sequence[Incident], failure: str | None
) -> FaultResult:
    """Hold the incidents against the fault. `failure` is the run's own cause, if it stopped."""
    causes = [each.cause for each in incidents] + [failure] * (failure is not None)
    lost = round(sum(each.seconds_lost for each in incidents), 3)
    result = FaultResult(fault, injection.cause, list(map(str, causes)), lost, "wrong")
    # A script that stops by an exception has an incident of its own, from the supervisor.
    deaths = [each for each in incidents if failure is None or each.actor != JOB]
    if strangers := sorted({each.actor for each in deaths} - injection.names):
        result.note = f"it names {', '.join(strangers)}"
    elif not injection.least <= len(deaths) <= injection.most:
        result.note = f"it has {len(deaths)} incidents"
    elif not causes:
        result.verdict = "no harm"
    elif set(causes) <= {injection.cause, "unknown"}:
        result.verdict = "undecided" if "unknown" in causes else "right"
    if fault.kind in OF_THE_TIER and result.verdict != "wrong" and deaths:
        _judge_the_recovery(result, deaths[-1].done)
    return result


def _judge_the_recovery(result: FaultResult, done: str) -> None:
    """Hold the account of a recovery against what was done to the fast tier."""
    result.note = done
    if result.fault.kind == "lost_tier":
        result.verdict = "wrong" if "from the fast tier" in done else result.verdict
    elif "passed over the fast tier" not in done:
        result.verdict, result.note = "skipped", f"the damage was not read: {done}"


class RoundRunner:
    def __init__(
        self, trial: Trial, baseline: Baseline, show: Callable[[FaultResult], None]
    ) -> None:
        self._trial, self._baseline, self._show = trial, baseline, show
        self._timeout = _LEAST_TIMEOUT + _TIMES_BASELINE * baseline.seconds
        self._injector = FaultInjector(trial, self._timeout)
        self._known: set[Path] = set()
        self._failure: str | None = None

    def run(self, seed: int, faults: Sequence[Fault]) -> Round:
        trial, round_ = self._trial, Round(seed)
        stops = [*(fault.step for fault in faults), self._baseline.steps]
        trial.allow(stops[0] - 1)
        trial.start()
        try:
            pause = self._settle(Injection(least=0), stops[0])
            for drawn, following in zip(faults, stops[1:], strict=True):
                round_.results.append(FaultResult(fault := self._injector.aimed(drawn)))
                round_.results[-1], pause = self._one(fault, pause, following)
                self._show(round_.results[-1])
            trial.allow(math.inf)
            trial.until(lambda: trial.process.poll() is not None, "its end", self._timeout)
            if trial.process.returncode:
                raise Ended(f"the job ended with exit status {trial.process.returncode}")
        except Stuck as error:
            last = round_.results[-1] if round_.results else None
            after = f" after the {last.fault} in step {last.fault.step}" if last else ""
            round_.problems.append(f"{error}{after}. Its last words:\n{trial.last_words()}")
            return round_
        round_.problems += [f"{e.headline()}, with no fault" for e in self._news(take=True)]
        injected = [each.fault.kind for each in round_.results if each.verdict != "skipped"]
        goings_back = sum(kind in GOING_BACK for kind in injected)
        round_.problems += differences(self._baseline, trial.folder, stops[0], goings_back)
        round_.problems += leftovers(self._baseline, trial, self._injector.damaged)
        return round_

    def _one(self, fault: Fault, pause: Pause, following: int) -> tuple[FaultResult, Pause]:
        delay, self._failure = fault.moment * self._baseline.step_seconds.get(fault.step, 0.0), None
        try:
            injection = self._injector.inject(fault, pause, delay, following - 1)
        except NotPossible as reason:
            self._trial.allow(following - 1)
            pause = self._settle(Injection(least=0), following)
            return FaultResult(fault, verdict="skipped", note=str(reason)), pause
        with injection.undo:
            pause = self._settle(injection, following)
        result = judged(fault, injection, self._news(take=True), self._failure)
        if fault.kind == "divergence":
            self._skip_unless_diverged(result)
        return result, pause

    def _skip_unless_diverged(self, result: FaultResult) -> None:
        request = self._trial.folder.divergence(result.fault.targets[0])
        if request.exists():
            request.unlink()
            if result.verdict != "wrong":
                result.verdict = "skipped"
                result.note = "it was killed, but had no floating-point tensor to change"

    def _news(self, *, take: bool = False) -> list[Incident]:
        paths = set(incident_paths(self._trial.folder.run)) - self._known
        self._known |= paths if take else set()
        return read_incidents(list(paths))

    def _settle(self, injection: Injection, step: int) -> Pause:
        """Wait until the driver pauses before `step`, and all that died is back."""
        trial, began = self._trial, time.monotonic()

        def settled() -> Pause | None:
            if time.monotonic() - began > 2 + 2 * self._baseline.step_seconds.get(step - 1, 0.0):
                injection.undo.close()
            if any(map(is_running, injection.victims)):
                return None
            if (pause := trial.paused_at(step)) is None or pause.pid in injection.victims:
                return None
            actors = trial.present()["actors"]
            is_back = all(
                e["state"] == ActorState.READY and e["pid"] not in injection.victims for e in actors
            )
            is_closed = all(each.outcome != IncidentOutcome.RECOVERING for each in self._news())
            return pause if actors and is_back and is_closed else None

        while True:
            try:
                return trial.until(settled, f"step {step}", self._timeout)
            except Ended:
                # With its disk full a run may stop, if it says why and the same command goes on.
                if injection.cause != "disk_full" or self._failure is not None:
                    raise
                self._failure = "unknown"
                with ignoring(KeyError):
                    self._failure = trial.present()["cause"] or "unknown"
                trial.start()
