"""Keeps a training that runs outside Ray at the level Steps, in each of its ranks.

Between two steps each rank copies its trainer's state to the fast tier. After a death the
supervisor starts the command again, and the ranks load the newest state that they all have.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NoReturn

from raykeep import context
from raykeep.actor.process import mkl
from raykeep.checkpoint.errors import Damaged
from raykeep.errors import RaykeepError
from raykeep.launch import first_draws
from raykeep.launch.checkpointed import SAVE, Checkpointed
from raykeep.launch.steps import durable
from raykeep.launch.steps.batches import Batches
from raykeep.launch.steps.kept_object import KeptObject
from raykeep.launch.steps.ranks import Ranks, all_are_launched
from raykeep.launch.steps.saves import Found, Saves
from raykeep.launch.training import Training, the_launch, warn
from raykeep.state.capture import Unsaveable
from raykeep.store import launching
from raykeep.store.folder import JOB
from raykeep.store.launching import CHECKPOINTS, STEPS
from raykeep.store.states import Ending, RunState
from raykeep.store.stop import StopRequest, read_stop, write_stop
from raykeep.store.warnings import write_warning_once
from raykeep.util.log import ignored, ignoring

__all__ = ["Batches", "Described", "Stepped", "Unsaveable", "can_attach"]

# What an integration stores beside a state: any value, and notes in JSON.
Described = tuple[Any, dict[str, Any]]

# Saves may take this share of the time, and that many seconds more. A step goes without one if not.
_SHARE_OF_THE_TIME, _SECONDS_IN_HAND = 0.1, 20.0
_SECONDS_BETWEEN_RECORDS = 1.0
_NO_KEY = [""]  # unlike an empty list, it does not have a refusal advise --allow-change


def can_attach() -> bool:
    """Say whether a training that begins now may be kept. Every rank calls it."""
    if context.current() is not None:  # the script has called `raykeep.start`
        return False
    if not (are_here := all_are_launched()):
        warn("this training is not kept, as not all of its ranks run under `raykeep launch`")
    return are_here


class Stepped:
    """One training. Every rank makes one, and makes the same calls of it.

    Making it finds the state to go on from. It refuses other `settings` than that state's, but for
    the patterns in `changeable` under `--allow-change`.
    """

    def __init__(
        self,
        trainer: str,
        settings: Mapping[str, Any],
        changeable: Sequence[str],
        reasons: Sequence[str] = (),
    ) -> None:
        """`reasons` are any that are known to rule this level out, for doctor to report."""
        self._trainer, self._launch = trainer, the_launch()
        self._ranks = ranks = Ranks(self._launch)
        self._training: Training | None = None  # on the ranks that report to a supervisor
        self._progress: Checkpointed | None = None
        self._kept: KeptObject | None = None
        self._open = ExitStack()
        self._settings = {**settings, "ranks": ranks.size}
        self._record = record = ranks.each(lambda: self._claim(reasons))[ranks.reporter]
        self.path = record.folder_below(self._launch.shared_folder).path
        self._folder = record.states_below(self._launch)
        self._saves = Saves(self._launch, record.number, self._folder, ranks, self.warn)
        self._found = self._saves.find(self._open)
        self._in_hand, self._counted_at, self._recorded_at = _SECONDS_IN_HAND, math.inf, 0.0
        ranks.each(lambda: self._require_a_way_on(changeable))

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def budget(self) -> int:
        """The host memory that a node's saves may take."""
        return self._saves.budget

    @property
    def notes(self) -> dict[str, Any] | None:
        """What was given with the state that it will go on from, or None if there is none."""
        return self._found.checkpoint.manifest.layout["notes"] if self._found else None

    @property
    def has_finished(self) -> bool:
        """Whether that state is the final one."""
        return bool(self._found and self._found.checkpoint.manifest.layout["is_final"])

    @property
    def is_of_an_earlier_launch(self) -> bool:
        """Whether the user has started the command again since that state was saved."""
        saved_by = self._found and self._found.checkpoint.manifest.layout["launch"]
        return bool(self.gather(saved_by != self._launch.id)[0])

    @property
    def step(self) -> int:
        """The steps that that state has had."""
        return self._found.save.step if self._found else 0

    @property
    def reached(self) -> int:
        """The last step that an earlier start has finished."""
        return max(self._record.step, self.step)

    @property
    def own_checkpoint(self) -> tuple[str, float] | None:
        """The trainer's last and its time, if an earlier start had the level Checkpoints."""
        record = self._record
        has_one = record.level == CHECKPOINTS and record.checkpoint is not None
        return (str(record.checkpoint), record.saved_at) if has_one else None

    @property
    def earlier_reasons(self) -> list[str]:
        """Why it had that level."""
        return list(self._record.notes_of_trainer.get("reasons", ()))

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value."""
        return self._ranks.gather(value)

    def warn(self, text: str) -> None:
        """Say it in the output, and once in `status`."""
        if self._training is not None:
            warn(text)
            with ignoring(OSError):
                folder = self._launch.supervisors_folder
                write_warning_once(folder, 0, JOB, "not_kept", text)

    def forget(self) -> None:
        """Go on from where the trainer is, as that is later than any state that was found."""
        self._found = None

    def keep(
        self,
        trainer: Any,
        transient: Collection[str],
        always: Collection[str],
        batches: Batches,
        step: int,
    ) -> Any:
        """Begin to keep the trainer, between two steps. Returns the `more` of a state it loads.

        Every start must call it at the same point. With no state to load, `step` steps are done.
        `transient` and `always` name what is never kept, and what is even if no step changes it.
        It raises `Unsaveable` if the trainer cannot be kept.
        """
        mkl.choose_kernels()
        kept = self._kept = KeptObject(trainer, transient, always, self.warn)
        self._batches, found, more = batches, self._found, None
        with self._open:
            if found:
                more, step = self._load(kept, found), found.save.step
            else:
                self._capture(None)
        self._saves.go_on_from(found and found.save)
        if self._training is not None:
            self._progress = self._training.with_steps(self._trainer)
            self._progress.begin(step)
            self._note(step, self._record.steps, is_saved=True)
        self._counted_at = time.monotonic()
        return more

    def between_steps(
        self, finished: int, total: int | None, describe: Callable[[], Described]
    ) -> None:
        """Save the state after this many steps. At a stop, save it durably and exit.

        It raises `Unsaveable` if the trainer can be kept no longer.
        """
        now = time.monotonic()
        earned = _SHARE_OF_THE_TIME * (now - self._counted_at)
        self._in_hand = min(self._in_hand + earned, _SECONDS_IN_HAND)
        said = self.gather((self._is_asked_to_stop(), self._in_hand >= 0))
        is_stopping = any(stops for stops, _ in said)
        is_due = is_stopping or all(has_time for _, has_time in said)
        is_saved = is_due and self._save(finished, describe(), durably=is_stopping, is_final=False)
        self._note(finished, total, is_saved=is_saved)
        if is_stopping:
            self.stop()
        self._counted_at = time.monotonic()
        self._in_hand -= self._counted_at - now

    def save_the_end(self, finished: int, described: Described) -> None:
        """Save the final state, which a later start of the command only loads."""
        is_saved = False
        try:
            with self.doing(SAVE):
                is_saved = self._save(finished, described, durably=True, is_final=True)
        except Unsaveable as error:
            self.warn(f"another start would make its last step again, as {error}")
            ignored(error)
        self._note(finished, finished, is_saved=is_saved)

    def close(self, *, has_finished: bool) -> None:
        self._open.close()
        self._saves.close(is_needed=not has_finished)
        if has_finished and self._training is not None:
            self._training.finish()

    def doing(self, what: str) -> AbstractContextManager[None]:
        """Return a context in which a save or a validation is timed apart from the steps."""
        return self._progress.doing(what) if self._progress else nullcontext()

    def with_checkpoints(self, reasons: Sequence[str], first: int) -> Checkpointed | None:
        """Take the level below. It returns None on a rank that reports to no supervisor."""

        def take() -> None:
            if (training := self._training) is None:
                return
            if self._found and self._kept is None:
                raise training.refusal(self.step, STEPS, "; ".join(reasons))
            has_begun = self._progress is not None
            self._progress = training.with_checkpoints(reasons)
            self._progress.note(reasons=list(reasons))
            if not has_begun:
                self._progress.begin(first)

        self._ranks.each(take)
        if self.gather(self._kept is None and self.own_checkpoint)[
            0
        ]:  # which is later than any state
            self._saves.go_on_from(None)
        return self._progress

    def is_stopping(self) -> bool:
        """Say whether any node has been asked to stop."""
        return any(self.gather(self._is_asked_to_stop()))

    def stop(self) -> NoReturn:
        """Exit, once every rank is here and every node's supervisor can find the request."""
        folder = self._launch.supervisors_folder
        asked = next(filter(None, self.gather(read_stop(folder))), None)
        if asked and self._training is not None and read_stop(folder) is None:
            with ignoring(OSError):
                write_stop(folder, StopRequest(asked.cause, f"on another node, {asked.evidence}"))
        self.gather(None)
        raise SystemExit(RunState.STOPPED.exit_code)

    def _is_asked_to_stop(self) -> bool:
        return self._progress is not None and self._progress.is_stopping

    def _claim(self, reasons: Sequence[str]) -> Any:
        if self._ranks.rank != self._ranks.reporter:
            return None
        self._training = Training(self._settings, has_ranks=True)
        self._training.require_no_higher_level(f"it runs {self._trainer}")
        if self._launch.is_doctors and reasons:
            self._training.with_checkpoints(reasons)
        elif self._launch.is_doctors:
            self._training.with_steps(self._trainer)
        return self._training.record

    def _require_a_way_on(self, changeable: Sequence[str]) -> None:
        record = self._record
        has_a_durable_one = record.level == STEPS and record.checkpoint is not None
        if self._training is not None and record.config and (self._found or has_a_durable_one):
            self._training.require_the_same(_NO_KEY if self.has_finished else changeable)
        if has_a_durable_one and not self._found:
            self._give_up(f"{record.checkpoint} is missing or damaged")

    def _give_up(self, why: str) -> NoReturn:
        raise RaykeepError(
            f"{self.path} cannot go on: {why}. Give --dir a new folder, and the trainer a "
            "checkpoint of its own to resume from"
        )

    def _load(self, kept: KeptObject, found: Found) -> Any:
        read: list[Any] = []
        problem = _problem(lambda: read.extend(kept.read(found.checkpoint, self.budget)), Damaged)
        for text, is_a_copy in self.gather((problem, found.is_a_copy)):
            if text is not None:
                (self._start_again if is_a_copy else self._give_up)(text)
        (more, place), finish = read
        self._ranks.each(finish)  # first, as a callback may have changed the data set
        if place is not None and not self._batches.go_to(place, lambda e: all(self.gather(e))):
            self._on_other_data(found.save.step)
        return more

    def _start_again(self, why: str) -> NoReturn:
        """The trainer is set for that copy's step, so only another start can load an older one."""
        self._saves.drop_the_copies()
        evidence = [f"its copy in the fast tier was lost while it was being loaded: {why}"]
        launching.write_ending(self._launch, Ending(RunState.DEAD, "unknown", evidence))
        self.gather(None)
        raise SystemExit(1)

    def _on_other_data(self, step: int) -> None:
        text = f"the batches before step {step + 1} are not those that it has trained on"
        if not self._launch.options.get("allow_change"):
            raise RaykeepError(
                f"{self.path} holds a run on other data: {text}. Put the data back, and shuffle "
                "it with a fixed seed; to go on at that place in these data, give --allow-change"
            )
        self.warn(f"{text}; it goes on at that place in the present data")

    def _save(self, step: int, described: Described, *, durably: bool, is_final: bool) -> bool:
        with self._launch.folder.writing():
            first_draws.store()
        more, notes = described
        sources, layout = self._capture((more, None if is_final else self._batches.place()))
        facts = {"notes": notes, "is_final": is_final, "launch": self._launch.id}
        return self._saves.save(step, durable.Part(sources, layout | facts), durably=durably)

    def _capture(self, more: Any) -> durable.Part:
        """If one rank's state cannot be saved, all of them raise `Unsaveable`."""
        parts, kept = list[durable.Part](), self._kept
        assert kept is not None
        problems = self.gather(_problem(lambda: parts.append(kept.capture(more)), Unsaveable))
        if problem := next(filter(None, problems), None):
            raise Unsaveable(problem.partition(". If ")[0])  # whose advice is for an actor
        return parts[0]

    def _note(self, finished: int, total: int | None, *, is_saved: bool) -> None:
        now, written = time.monotonic(), self._saves.durable
        if self._progress and (is_saved or now - self._recorded_at > _SECONDS_BETWEEN_RECORDS):
            saved = {"saved": finished, "saved_at": time.time()} if is_saved else {}
            path = written and str(durable.folder_of(self._folder, written))
            self._progress.note_steps(finished, total, checkpoint=path, **saved)
            self._recorded_at = now


def _problem(work: Callable[[], object], kind: type[Exception]) -> str | None:
    try:
        work()
    except kind as error:
        return str(error)
    return None
