"""Gives an integration the run folder and the options of a training, and records its level."""

import atexit
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from raykeep.checkpoint.staging import DEFAULT_BUDGET
from raykeep.cli.supervised import prepare_to_drive
from raykeep.errors import RaykeepError
from raykeep.history.settings import Settings
from raykeep.launch import in_driver
from raykeep.launch.checkpointed import Checkpointed
from raykeep.options import Divergence, Snapshots
from raykeep.redaction.hiding import redact
from raykeep.store import launching
from raykeep.store.launching import ACTORS, CHECKPOINTS, STEPS, Launch, TrainingRecord
from raykeep.store.mark import finished_steps
from raykeep.store.states import Ending, RunState
from raykeep.supervisor import job_secrets
from raykeep.util import lock
from raykeep.util.log import ignoring

_LOCK_SECONDS = 60.0


class Training:
    """One training of a launched command. A later one gets a run folder below the first's."""

    def __init__(self, settings: Mapping[str, Any], *, has_ranks: bool = False) -> None:
        """`settings` are those that give the training its meaning, by their dotted keys.

        `has_ranks` says that this process is a rank that speaks for its node, and no driver.
        """
        self._launch, self._settings = the_launch(), settings
        stored = Settings.of(settings, None, False)
        text = json.dumps(stored and stored.config, sort_keys=True, default=str)
        job_secrets.tell_the_supervisor()
        with self._launch.folder.writing():
            key = hashlib.sha256(text.encode()).hexdigest()[:16]
            self._record = _claim(self._launch, key, has_ranks=has_ranks)
        self._folder = self._record.folder_below(self._launch.folder)

    @property
    def path(self) -> Path:
        """Its run folder."""
        return self._folder.path

    @property
    def record(self) -> TrainingRecord:
        """As it was when the training was claimed, or took its level."""
        return self._record

    @property
    def scratch(self) -> Path | None:
        """In a drill, the folder that is to take all that the trainer writes."""
        return Path(self._launch.scratch) if self._launch.scratch else None

    @property
    def has_kept_steps(self) -> bool:
        return self._folder.read_info() is not None and finished_steps(self._folder) > 0

    @property
    def checkpointed(self) -> Checkpointed:
        """What it has done at the level Checkpoints, if it has ever run there."""
        return Checkpointed(self._launch, self._record)

    def with_actors(
        self, trainer: str, changeable: Sequence[str], slow_imports: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Take the level Actors, and return the user's options for `raykeep.start`."""
        self._take(ACTORS, f"it runs {trainer}")
        with ignoring(ValueError):  # this is not the main thread
            prepare_to_drive(slow_imports)
        given = self._launch.options
        snapshots = dict(given.get("snapshots", {}))
        mirror, adopt = snapshots.pop("mirror", None), snapshots.pop("adopt_mirror", False)
        if mirror is not None and self._record.number > 1:
            mirror = f"{mirror.rstrip('/')}-training-{self._record.number}"
        return {
            "allow_change": changeable if given.get("allow_change") else (),
            "budget": given.get("budget", DEFAULT_BUDGET),
            "local_dir": given.get("local_dir"),
            "snapshots": Snapshots(**snapshots),
            "divergence": Divergence(**given.get("divergence", {})),
            "mirror": mirror,
            "adopt_mirror": adopt,
        }

    def with_checkpoints(self, reasons: Sequence[str], free: Sequence[str] = ()) -> Checkpointed:
        """Take the level Checkpoints, since those reasons rule out a higher one.

        A resume may change the settings whose keys are in `free`.
        """
        why, record = "; ".join(reasons), self._record
        self.require_no_higher_level(why)
        settings = self._compared(free, changeable=True)
        if record.checkpoint is not None and record.level != STEPS:
            settings.require_allowed(self.path, record.config)
        higher = STEPS if record.has_ranks else ACTORS
        return self._take_a_lower(CHECKPOINTS, f"not {higher}, as {why}", settings)

    def with_steps(self, trainer: str) -> Checkpointed:
        """Take the level Steps. `raykeep.launch.stepped` does that for an integration."""
        return self._take_a_lower(STEPS, f"it runs {trainer}", self._compared((), changeable=True))

    def require_the_same(self, changeable: Sequence[str]) -> None:
        """Refuse other settings than it had, but for those that `--allow-change` may change."""
        settings = self._compared((), changeable=changeable)
        settings.require_allowed(self.path, self._record.config)

    def require_no_higher_level(self, why: str) -> None:
        """Refuse what needs the level Actors, which this job lacks for that reason."""
        if self.has_kept_steps:
            raise self.refusal(finished_steps(self._folder), ACTORS, why)
        if self.scratch and not self._launch.is_doctors:
            raise RaykeepError(f"a drill needs the level Actors, which this job lacks, as {why}")

    def refusal(self, steps: int, level: str, why: str) -> RaykeepError:
        """Return the error for a start that cannot use the steps that a higher level has kept."""
        return RaykeepError(
            f"{self.path} holds {steps} steps at the level {level}, and this start cannot go on "
            f"from them, as {why}. Put that back, or give --dir a new folder to go on from the "
            "trainer's own checkpoints"
        )

    def _compared(self, free: Sequence[str], *, changeable: bool | Sequence[str]) -> Settings:
        allowed = changeable if self._launch.options.get("allow_change") else False
        settings = Settings.of(self._settings, None, allowed, free)
        assert settings is not None
        return settings

    def _take_a_lower(self, level: str, reason: str, settings: Settings) -> Checkpointed:
        self._record = record = self._as_stored()
        changes = {"checkpoint": None} if {record.level, level} == {STEPS, CHECKPOINTS} else {}
        self._take(level, reason, config=settings.config, **changes)
        if unused := [key for key in ("snapshots", "divergence") if key in self._launch.options]:
            warn(f"{' and '.join(f'{key}.*' for key in unused)} have no effect at this level")
        return self.checkpointed

    def finish(self) -> None:
        """Say that it has ended well, so that a crash as its Python exits is no death."""
        record = self._as_stored()
        launching.write_training(self._launch.folder, replace(record, is_finished=True, doing=None))
        atexit.register(launching.note_a_hook, self._launch, "exits", f"training {record.number}")

    def _as_stored(self) -> TrainingRecord:
        return launching.read_trainings(self._launch.folder)[self._record.number - 1]

    def _take(self, level: str, reason: str, **changes: Any) -> None:
        self._record = replace(self._record, level=level, **changes)
        if self._record.number > 1:
            reason += f". This is training {self._record.number}, in {self.path}"
        if self._launch.is_doctors:
            in_driver.end_with(level, reason, *_warnings)
        with self._launch.folder.writing():
            launching.write_training(self._launch.folder, self._record)
            launching.write_level(self._launch, level, reason)


_warnings: list[tuple[str, str]] = []


def warn(text: str) -> None:
    """Tell the user something at a training's start. Doctor lists it too."""
    _warnings.append(("warning", redact(text)))
    print(f"raykeep: warning: {redact(text)}", file=sys.stderr)


@contextmanager
def ending_plainly() -> Iterator[None]:
    """End the process at a `RaykeepError` with one line, which Hydra would bury in a traceback."""
    try:
        yield
    except RaykeepError as error:
        cause = getattr(error, "cause", None)  # an actor's arrives wrapped in its traceback
        _exit_for(cause if isinstance(cause, RaykeepError) else error)


def _exit_for(error: RaykeepError) -> NoReturn:
    launch, text = the_launch(), redact(str(error))
    print(f"raykeep: {text}", file=sys.stderr)
    launching.write_ending(launch, Ending(RunState.FAILED, "exception", [text]))
    raise SystemExit(1) from None


def the_launch() -> Launch:
    if (launch := Launch.of_this_process()) is None:
        raise RaykeepError("this process does not run under `raykeep launch`")
    return launch


def _claim(launch: Launch, key: str, *, has_ranks: bool) -> TrainingRecord:
    """Take the first free record with these settings, or else the first free one, or a new one."""
    launch.files.trainings.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (held := lock.acquire(launch.files.trainings / "lock", _LOCK_SECONDS)) is None:
        raise launch.folder.in_use(None)
    try:
        records = launching.read_trainings(launch.folder)
        free = [each for each in records if _is_free(each, launch)]
        new = TrainingRecord(len(records) + 1, uuid.uuid4().hex)
        record = replace(
            next(iter([*(each for each in free if each.key == key), *free]), new),
            key=key,
            launch=launch.id,
            supervisor=launch.supervisor,
            attempt=launch.attempt,
            pid=os.getpid(),
            is_finished=False,
            has_ranks=has_ranks,
            doing=None,
        )
        launching.write_training(launch.folder, record)
        return record
    finally:
        held.release()


def _is_free(record: TrainingRecord, launch: Launch) -> bool:
    is_an_earlier_attempts = record.supervisor == launch.supervisor and not record.is_of(launch)
    return record.launch != launch.id or is_an_earlier_attempts
