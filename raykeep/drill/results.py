"""Compares what a finished trial has left with the undisturbed one."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from raykeep.drill.folder import Changes, FinalState, TrialFolder, differing
from raykeep.drill.trial import Trial
from raykeep.store import documents, snapshots
from raykeep.store.folder import DRIVER
from raykeep.store.mark import read_mark
from raykeep.store.warnings import read_warnings
from raykeep.supervisor.senders import command_of

_NAMED = 3
_HALF_MADE = re.compile(r"^\.(?!raykeep\.lock$)|^rehearsal$|\.revoked-")


@dataclass(frozen=True)
class Baseline:
    """The undisturbed trial, which those with faults are compared with."""

    folder: TrialFolder
    seconds: float
    steps: int
    step_seconds: dict[int, float]
    actors: list[str]
    temporary: int  # files and folders that it left in TMPDIR
    ignored: Collection[str]  # logged values and attributes

    @classmethod
    def of(cls, trial: Trial, seconds: float, ignored: Collection[str]) -> "Baseline":
        times = {r["step"]: r["ended"] - r["began"] for r in _rows(trial.folder.run.step_times)}
        actors = sorted(_final_state(trial.folder).keys() - {DRIVER})
        temporary = len(os.listdir(trial.scratch))
        return cls(trial.folder, seconds, len(times), times, actors, temporary, ignored)

    def changes(self) -> list[Changes]:
        return list(filter(None, (documents.read(Changes, p) for p in self.folder.all_changes())))

    def mistakes(self) -> Iterator[str]:
        """Yield a sentence for each `@readonly` method that changes kept state."""
        for each in self.changes():
            for method in dict.fromkeys(each.in_readonly.values()):
                names = [name for name, by in each.in_readonly.items() if by == method]
                if names := [name for name in names if not self.ignores(name)]:
                    yield (
                        f"{each.actor}: {method} is @readonly, but changes {_some(names)}. That is "
                        "kept, but may cost a replay or a save: remove the decorator, or make the "
                        "attribute transient"
                    )

    def ignores(self, name: str) -> bool:
        return any(
            name == each or name.startswith(f"{each}.") or fnmatchcase(name, each)
            for each in self.ignored
        )


def _rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith(b"}")]


def _final_state(folder: TrialFolder) -> dict[str, Any]:
    return found.actors if (found := documents.read(FinalState, folder.final_state)) else {}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def _unequal(baseline: Baseline, then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    keys = (key for key in then | now if not baseline.ignores(key))
    return [key for key in keys if then.get(key, ...) != now.get(key, ...)]


def differences(
    baseline: Baseline, trial: TrialFolder, first_fault: int, goings_back: int = 0
) -> list[str]:
    """Compare the trial's end. Its faults have sent it back to a snapshot `goings_back` times."""
    found = [*_in_metrics(baseline, trial, first_fault)]
    infos = [folder.run.read_info() for folder in (baseline.folder, trial)]
    if keys := _unequal(baseline, *(info.summary if info else {} for info in infos)):
        found.append(f"the summary differs in {_some(keys)}")
    then, now = _final_state(baseline.folder), _final_state(trial)
    for actor in sorted(then.keys() | now.keys()):
        names = differing(then.get(actor, {}), now.get(actor, {}))
        if names := [name for name in names if not baseline.ignores(name)]:
            found.append(f"{actor} ends with another {_some(names)}")
    if found:
        found += _suspects(baseline)
    finished = Counter(row["step"] for row in _rows(trial.run.step_times))
    went_back = [each for each in read_warnings(trial.run) if each.kind == "went_back"]
    if len(went_back) > goings_back:
        reasons = dict.fromkeys(each.text.rpartition(". ")[0] for each in went_back)
        found.append(f"a recovery went back to a snapshot: {'; '.join(reasons)}")
    for each in went_back:
        finished.subtract(range(each.step or 0, (each.step or 0) + each.steps_lost))
    if again := [str(step) for step, count in finished.items() if count > 1]:
        found.append(f"a finished step was lost and made again: {_some(again)}")
    return found


def _in_metrics(baseline: Baseline, trial: TrialFolder, first_fault: int) -> Iterator[str]:
    then, now = _rows(baseline.folder.run.metrics), _rows(trial.run.metrics)
    if len(then) != len(now):
        yield f"it logged {len(now)} steps, and not {len(then)}"
    for step, (a, b) in enumerate(zip(then, now, strict=False)):
        if keys := _unequal(baseline, a, b):
            key, early = keys[0], step < first_fault
            yield (
                f"step {step} is the first to differ, in {_some(keys)}: "
                f"{str(a.get(key))[:60]} became {str(b.get(key))[:60]}"
                + (
                    ". That is before any fault, so the job does not repeat itself: seed its "
                    "generators, or --ignore a value that holds a time"
                    if early
                    else ""
                )
            )
            return


def _suspects(baseline: Baseline) -> Iterator[str]:
    for each in baseline.changes():
        if each.transient:
            names = [f"{name} (in {method})" for name, method in each.transient.items()]
            yield f"a suspect: {each.actor} changes {_some(names)}, which it may not keep"


def leftovers(baseline: Baseline, trial: Trial, damaged: Sequence[Path]) -> Iterator[str]:
    """Yield a sentence for each process or file that the trial should not have left."""
    for pid in trial.orphans():
        yield f"process {pid} ({command_of(pid)}) outlived the job"
    if len(temporary := os.listdir(trial.scratch)) > baseline.temporary:
        yield f"it left more in the temporary folder than an undisturbed run: {_some(temporary)}"
    run = trial.folder.run
    mark = read_mark(run)
    stray = [p for p in run.path.rglob("*") if _HALF_MADE.search(p.name)]
    needed = {*os.listdir(baseline.folder.run.versions), *(mark.versions if mark else ())}
    needed.update(name for each in snapshots.newest_first(run) for name in each.versions)
    stray += [path for path in run.versions.iterdir() if path.name not in needed]
    if len(set_aside := list(run.actors.glob("*/checkpoints/*.damaged-*"))) > len(damaged):
        stray += set_aside
    if stray:
        yield f"it left {_some([str(path.relative_to(run.path)) for path in stray])}"
