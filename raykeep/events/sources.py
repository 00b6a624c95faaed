"""Reads events from a run folder: those of one launch, or of a whole supervised job.

The files are the queue. So a slow callback costs no memory and misses nothing, and a process other
than the driver can follow the run.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raykeep.events.callback import RunView
from raykeep.history.postmortem import status_with_cause
from raykeep.redaction.hiding import redact
from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, incident_paths
from raykeep.store.states import IncidentOutcome, RunState
from raykeep.store.supervision import Announcement
from raykeep.store.warnings import RunWarning, warning_paths
from raykeep.util import lock

Event = tuple[str, tuple[Any, ...]]  # a method of `Callback`, and its arguments


@dataclass(frozen=True)
class Subject:
    """What is followed: a launch, or with none the supervisor's job. `known` files are no news."""

    folder: RunFolder
    launch: int | None
    known: frozenset[Path]
    since: float

    def has_ended(self) -> bool:
        if self.launch is None:
            return not lock.is_held(self.folder.supervisor_lock)
        info = self.folder.read_info() if lock.is_held(self.folder.lock) else None
        return info is None or (info.launch, info.state) != (self.launch, RunState.RUNNING)


def _read(folder: RunFolder, path: Path) -> Incident | RunWarning | None:
    if path.parent == folder.incidents:
        return documents.read_if_sound(Incident, path)
    return documents.read_if_sound(RunWarning, path)


def old_records(folder: RunFolder) -> frozenset[Path]:
    """Return the warnings so far, and the incidents that no launch has yet to recover from."""
    known = set(warning_paths(folder))
    for path in incident_paths(folder):
        record = _read(folder, path)
        if not (isinstance(record, Incident) and record.outcome == IncidentOutcome.RECOVERING):
            known.add(path)
    return frozenset(known)


class Records:
    """One reader's place among the incidents and warnings: of one launch, or with none of all."""

    def __init__(self, launch: int | None = None, known: Iterable[Path] = ()) -> None:
        self._launch = launch
        self._seen = set(known)

    def news(
        self, *folders: RunFolder, not_yet: Collection[IncidentOutcome] = ()
    ) -> Iterator[tuple[RunFolder, Incident | RunWarning]]:
        """Yield each once, oldest first. An incident waits while its outcome is in `not_yet`."""
        found: list[tuple[Incident | RunWarning, RunFolder, Path]] = []
        for folder in folders:
            paths = {*incident_paths(folder, self._launch), *warning_paths(folder, self._launch)}
            for path in paths - self._seen:
                if (record := _read(folder, path)) is None:
                    self._seen.add(path)
                elif not (isinstance(record, Incident) and record.outcome in not_yet):
                    found.append((record, folder, path))
        for record, folder, path in sorted(found, key=lambda each: each[0].time):
            self._seen.add(path)
            yield folder, record


class Source:
    """One callback's place among the events."""

    def __init__(self, subject: Subject) -> None:
        self._view = RunView(subject.folder)
        self._subject = subject
        self._records = Records(known=subject.known)
        self._deaths: set[tuple[str, float]] = set()
        self._step: int | None = None  # the next, once the loop has begun

    def news(self) -> Iterator[Event]:
        yield from self._deaths_and_warnings()
        if self._subject.launch is not None:
            yield from self._steps()

    def end(self) -> Event:
        subject = self._subject
        status, info = status_with_cause(subject.folder), subject.folder.read_info()
        if subject.launch is not None and info is not None and status["state"] == RunState.RUNNING:
            # Its supervisor still runs, or the next launch does.
            has_said = info.launch == subject.launch and info.state != RunState.RUNNING
            said = {key: getattr(info, key) for key in ("state", "cause", "evidence", "error")}
            status |= said if has_said else {"state": RunState.DEAD, "cause": "unknown"}
        return "on_end", (redact(status),)

    def _folders(self) -> set[RunFolder]:
        """A guarded script has a run folder beside guard's own."""
        own, announced = self._subject.folder, None
        if self._subject.launch is None:
            announced = documents.read_if_sound(Announcement, own.announcement)
        return {own, announced.folder if announced else own}

    def _deaths_and_warnings(self) -> Iterator[Event]:
        for folder, record in self._records.news(*self._folders()):
            if folder != self._subject.folder and record.time < self._subject.since:
                continue
            shown = redact(asdict(record))
            if isinstance(record, RunWarning):
                yield "on_warning", (shown,)
            elif (record.actor, record.time) not in self._deaths:  # it may be in both folders
                self._deaths.add((record.actor, record.time))
                yield "on_incident", (shown,)

    def _steps(self) -> Iterator[Event]:
        if self._step is None:
            info = self._subject.folder.read_info()
            if info is None or info.launch != self._subject.launch or info.first_step is None:
                return
            self._step = info.first_step
            if info.first_step or info.rollbacks:
                yield "on_resume", (info.first_step,)
        for row in self._view.rows(self._step):
            self._step = (step := row.pop("step")) + 1
            yield "on_step", (step, row)
