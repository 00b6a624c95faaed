"""One run of the job under a schedule of faults, each of which is seen to its end."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from raykeep.drill.faults import Harm, NotPossible, Saboteur
from raykeep.drill.results import Calm, differences, leftovers
from raykeep.drill.schedule import Fault
from raykeep.drill.trial import Ended, Stuck, Trial
from raykeep.probe.processes import stat_of
from raykeep.store.drill import Halt
from raykeep.store.incidents import Incident, incident_paths, read_incidents

_LEAST_PATIENCE, _TIMES_CALM = 120.0, 5


@dataclass
class Result:
    fault: Fault
    true_cause: str = ""
    causes: list[str] = field(default_factory=list)
    seconds_lost: float = 0.0
    verdict: str = "unfinished"  # or "right", "wrong", "undecided", "no harm" or "skipped"
    note: str = ""


@dataclass
class Round:
    seed: int
    results: list[Result] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def judged(fault: Fault, harm: Harm, incidents: Sequence[Incident], failure: str | None) -> Result:
    """`failure` is the cause that the run gave, if it stopped."""
    causes = [each.cause for each in incidents] + [failure] * (failure is not None)
    lost = round(sum(each.seconds_lost for each in incidents), 3)
    result = Result(fault, harm.cause, list(map(str, causes)), lost, "wrong")
    if strangers := sorted({each.actor for each in incidents} - harm.names):
        result.note = f"it names {', '.join(strangers)}"
    elif not harm.least <= len(incidents) <= harm.most:
        result.note = f"it has {len(incidents)} incidents"
    elif not causes:
        result.verdict = "no harm"
    elif set(causes) <= {harm.cause, "unknown"}:
        result.verdict = "undecided" if "unknown" in causes else "right"
    return result


class Conductor:
    def __init__(self, trial: Trial, calm: Calm, show: Callable[[Result], None]) -> None:
        self._trial, self._calm, self._show = trial, calm, show
        self._patience = _LEAST_PATIENCE + _TIMES_CALM * calm.seconds
        self._saboteur = Saboteur(trial, self._patience)
        self._known: set[Path] = set()
        self._failure: str | None = None

    def play(self, seed: int, faults: Sequence[Fault]) -> Round:
        trial, played = self._trial, Round(seed)
        stops = [*(fault.step for fault in faults), self._calm.steps]
        trial.allow(stops[0] - 1)
        trial.start()
        try:
            halt = self._settle(Harm(least=0), stops[0])
            for fault, following in zip(faults, stops[1:], strict=True):
                played.results.append(Result(fault))
                played.results[-1], halt = self._one(fault, halt, following)
                self._show(played.results[-1])
            trial.allow(math.inf)
            trial.until(lambda: trial.process.poll() is not None, "its end", self._patience)
            if trial.process.returncode:
                raise Ended(f"the job ended with exit status {trial.process.returncode}")
        except Stuck as error:
            last = played.results[-1] if played.results else None
            after = f" after the {last.fault} in step {last.fault.step}" if last else ""
            played.problems.append(f"{error}{after}. Its last words:\n{trial.last_words()}")
            return played
        played.problems += [f"{e.headline()}, with no fault" for e in self._news(take=True)]
        played.problems += differences(self._calm, trial.folder, stops[0])
        played.problems += leftovers(self._calm, trial, self._saboteur.damaged)
        return played

    def _one(self, fault: Fault, halt: Halt, following: int) -> tuple[Result, Halt]:
        delay, self._failure = fault.moment * self._calm.step_seconds.get(fault.step, 0.0), None
        try:
            harm = self._saboteur.strike(fault, halt, delay, following - 1)
        except NotPossible as reason:
            self._trial.allow(following - 1)
            halt = self._settle(Harm(least=0), following)
            return Result(fault, verdict="skipped", note=str(reason)), halt
        with harm.undo:
            halt = self._settle(harm, following)
        return judged(fault, harm, self._news(take=True), self._failure), halt

    def _news(self, *, take: bool = False) -> list[Incident]:
        paths = set(incident_paths(self._trial.folder.run)) - self._known
        self._known |= paths if take else set()
        return read_incidents(list(paths))

    def _settle(self, harm: Harm, step: int) -> Halt:
        """Until the driver waits before `step`, and all that died is back."""
        trial, began = self._trial, time.monotonic()

        def settled() -> Halt | None:
            if time.monotonic() - began > 2 + 2 * self._calm.step_seconds.get(step - 1, 0.0):
                harm.undo.close()
            if any((stat := stat_of(pid)) and stat.state != "Z" for pid in harm.doomed):
                return None
            if (halt := trial.halt(step)) is None or halt.pid in harm.doomed:
                return None
            actors = trial.present()["actors"]
            is_back = all(e["state"] == "ready" and e["pid"] not in harm.doomed for e in actors)
            is_closed = all(each.outcome != "recovering" for each in self._news())
            return halt if actors and is_back and is_closed else None

        while True:
            try:
                return trial.until(settled, f"step {step}", self._patience)
            except Ended:
                # With its disk full a run may stop, if it says why and the same command goes on.
                if harm.cause != "disk_full" or self._failure is not None:
                    raise
                self._failure = "unknown"
                with suppress(KeyError):
                    self._failure = trial.present()["cause"] or "unknown"
                trial.start()
