"""Follows, in its driver, a training that goes on from the trainer's own checkpoints."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from raykeep.driver.hooks.plain_deaths import death_of, ended_actors
from raykeep.store import launching
from raykeep.store.incidents import incident_paths, read_incidents, write_incident
from raykeep.store.launching import SAVE, STARTING, STEP, VALIDATION, Launch, TrainingRecord
from raykeep.store.states import Ending, IncidentOutcome, RunState
from raykeep.store.stop import read_stop
from raykeep.store.warnings import write_warning
from raykeep.util.log import ignoring
from raykeep.util.periodic import Periodic

__all__ = ["SAVE", "STEP", "VALIDATION", "Checkpointed"]

_LOOK_SECONDS = 0.25
_LOOKS_PER_ACTOR_TABLE = 4


class Checkpointed:
    """Records its steps and saves, so that a stop, a hang and a restart can be dealt with."""

    def __init__(self, launch: Launch, record: TrainingRecord) -> None:
        self._launch = launch
        self._record = record
        self._lock = threading.RLock()
        self._since = time.monotonic()
        self._looks = 0
        self._judged: set[str] = set()

    @property
    def id(self) -> str:
        """It stays the same through restarts."""
        return self._record.id

    @property
    def checkpoint(self) -> Path | None:
        """The last one that was given to `on_saved`, in this start or an earlier one."""
        return Path(self._record.checkpoint) if self._record.checkpoint else None

    @property
    def notes(self) -> dict[str, Any]:
        """What the integration has given to `note`."""
        return self._record.notes_of_trainer

    @property
    def path(self) -> Path:
        """A folder for the integration's own files."""
        (path := self._launch.files.trainings / str(self._record.number)).mkdir(exist_ok=True)
        return path

    @property
    def is_stopping(self) -> bool:
        return read_stop(self._launch.supervisors_folder) is not None

    def note(self, **values: Any) -> None:
        self._update(notes_of_trainer=self.notes | values)

    def on_saved(self, checkpoint: Path, step: int) -> None:
        """Record a checkpoint that the trainer has finished."""
        self._update(checkpoint=str(checkpoint), saved=step, saved_at=time.time())

    def note_steps(self, finished: int, total: int | None, **changes: Any) -> None:
        """Record that this many steps are finished, with any other fields of the record."""
        self._enter(STEP, step=finished, steps=total, **changes)

    def on_step(self, finished: int, total: int | None) -> None:
        """Record that this many steps are finished. At a stop, exit if they are all saved."""
        with self._lock:
            self.note_steps(finished, total)
            if self.is_stopping and self._record.saved >= finished and finished != total:
                raise SystemExit(RunState.STOPPED.exit_code)

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """Have the block timed as `SAVE` or `VALIDATION`, and not as a part of a step."""
        before = self._record.doing
        self._enter(what)
        yield
        self._enter(before)

    def longest(self, what: str) -> float | None:
        return self._record.longest.get(what)

    def begin(self, first: int, doing: str | None = STARTING) -> None:
        """Record that it goes on after step `first`, and what a death has thereby cost."""
        self._count_the_loss(first)
        self._update(step=first, saved=first, saved_at=time.time(), doing=doing)
        self._since = time.monotonic()

    @contextmanager
    def running(self, first: int, on_stop: Callable[[], object] | None) -> Iterator[None]:
        """Surround the training, which goes on after step `first`, once Ray is connected.

        `on_stop` has the trainer save at its step's end. With None, the steps cannot be followed.
        """
        self.begin(first, STARTING if on_stop else None)
        self._judged = {each.actor_id for each in ended_actors()}
        watch = Periodic("watching the job", _LOOK_SECONDS, lambda: self._look(on_stop))
        watch.start()
        try:
            yield
        except Exception:
            watch.stop()
            if death := self._death():  # which is the cause of the error
                launching.write_ending(self._launch, death)
            raise
        finally:
            watch.stop()

    def _look(self, on_stop: Callable[[], object] | None) -> None:
        with self._lock:
            record = self._record
            if self.is_stopping:
                is_all_saved = record.saved == record.step and record.doing != SAVE
                if on_stop is None or is_all_saved:
                    _exit(RunState.STOPPED.exit_code)
                on_stop()
                return
        self._looks += 1
        if self._looks % _LOOKS_PER_ACTOR_TABLE == 0:
            self.require_no_death()

    def require_no_death(self) -> None:
        """End the driver, for a restart, if an actor has died. Call it before a save too.

        A trainer may otherwise wait for that actor for ever, or go on without its samples.
        """
        if death := self._death():
            launching.write_ending(self._launch, death)
            _exit(1)

    def _death(self) -> Ending | None:
        for each in (entry for entry in ended_actors() if entry.actor_id not in self._judged):
            if death := death_of(each):
                return replace(death, state=RunState.DEAD)
            self._judged.add(each.actor_id)
        return None

    def _count_the_loss(self, first: int) -> None:
        record, folder = self._record, self._launch.supervisors_folder
        lost = max(record.step - first, 0)
        what = "the end" if record.level == launching.STEPS else "its checkpoint"
        where = f"{what} of step {first}" if first else "its beginning"
        text = f"it goes on from {where}; finished steps lost: {lost}"
        with ignoring(OSError):
            # An earlier training of the command, which has finished, has not died.
            deaths = read_incidents(incident_paths(folder)) if record.step != record.steps else []
            for each in deaths[-1:]:
                if each.outcome == IncidentOutcome.RESTARTED and each.closed_at is None:
                    now, done = time.time(), f"{each.done}; {text}"
                    seconds = round(now - min(record.saved_at or now, each.time), 3)
                    closed = replace(each, done=done, closed_at=now, seconds_lost=seconds)
                    write_incident(folder, replace(closed, steps_lost=lost))
            if lost:
                write_warning(folder, 0, "the job", "went_back", text, step=None, steps_lost=lost)
        if record.step:
            print("\n" * record.has_ranks + f"raykeep: {text}", file=sys.stderr)  # past a bar

    def _enter(self, what: str | None, **changes: Any) -> None:
        with self._lock:
            longest, now = dict(self._record.longest), time.monotonic()
            if (before := self._record.doing) is not None:
                longest[before] = max(longest.get(before, 0.0), round(now - self._since, 3))
            self._since = now
            self._update(doing=what, longest=longest, **changes)

    def _update(self, **changes: Any) -> None:
        with self._lock, self._launch.folder.writing():
            self._record = replace(self._record, **changes)
            launching.write_training(self._launch.folder, self._record)


def _exit(code: int) -> NoReturn:
    """End the driver from any thread. Ray ends its actors, and the supervisor what is left."""
    with ignoring(OSError, ValueError):
        sys.stdout.flush()
    os._exit(code)
