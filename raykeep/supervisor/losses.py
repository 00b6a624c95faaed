"""Counts the steps and the time that each restart of a job with no integration has really cost.

Nothing is assumed of a checkpoint that the job was offered: its output must show the resume. The
time runs from the last step before the death until the job is back at that step. A death meanwhile
takes over the rest, so that the incidents' times never overlap.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from raykeep.diagnose.step_counts import Count, StepCounts
from raykeep.rules.restart_point import Offer, RestartPoint, restart_point, undecided
from raykeep.store import documents
from raykeep.store.folder import JOB, RunFolder
from raykeep.store.incidents import Incident, describe_losses, write_incident
from raykeep.store.states import Resume
from raykeep.store.warnings import write_warning
from raykeep.util.log import ignoring

_REWRITE_SECONDS = 30.0  # for the incident of a job that is still on its way back
_NOT_YET = undecided("its output has shown no step since")
_IN_ITS_START = RestartPoint(Resume.UNKNOWN, "it had shown no step in that start")
_ANOTHER_COUNTER = undecided("it counts its steps in another way after a restart")


@dataclass
class _Loss:
    incident: Incident  # as it was first recorded
    since: float
    until: float
    point: RestartPoint | None = _NOT_YET
    steps: int = 0

    def recorded(self) -> Incident:
        return replace(
            self.incident,
            done=self.incident.done + (f"; {self.point.text}" if self.point else ""),
            resume=self.point.resume if self.point else None,
            steps_lost=self.steps,
            seconds_lost=round(max(self.until - self.since, 0.0), 3),
            closed_at=self.until,
        )


class Losses:
    def __init__(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._losses: list[_Loss] = []
        self._warnings: list[str] = []
        self._before: Count | None = None  # of the last start that showed steps
        self._stored: Count | None = None
        self._first_epoch: int | None = None
        self._furthest = 0  # step, of all the starts that the job has yet to catch up with
        self._offer: Offer | None = None
        self._began = time.time()
        self._unjudged: _Loss | None = None  # the one that left `_before`
        self._open: _Loss | None = None  # whose time is running
        self._point: RestartPoint | None = None  # of this start
        self._is_a_restart = self._has_an_integration = False

    @property
    def awaits_a_step(self) -> bool:
        """Whether no line of the output may be skipped, as the first step decides."""
        return self._before is not None and self._point is None

    @property
    def is_counting(self) -> bool:
        return self._open is not None

    def at_first_launch(self, offer: Offer | None) -> None:
        """Take the checkpoint with which a job goes on after a stop, if it does."""
        self._offer, self._is_a_restart = offer, offer is not None
        if offer is None:
            with ignoring(OSError):
                self._folder.step_count.unlink(missing_ok=True)
        self._before = documents.read_if_sound(Count, self._folder.step_count, OSError)

    def on_restart(self, incident: Incident, counts: StepCounts, offer: Offer | None) -> None:
        """Take the incident that ended a start with those counts."""
        if self._has_an_integration:
            return
        now, count = time.time(), self._counter_in(counts)
        self.on_end(counts)
        loss = _Loss(incident, max(self._began, offer.time if offer else 0.0), now)
        if self._open is not None and (self._point or counts.steps is None):
            loss.since = self._open.until
        if count is not None:
            if not self._is_a_restart:
                self._first_epoch = count.first_epoch
            if self._open is None:
                loss.since, self._furthest = count.last_at, count.done
            earlier = self._before or count
            largest = max(count.largest_rise, earlier.largest_rise)
            count = replace(count, stride=count.stride or earlier.stride, largest_rise=largest)
            self._before, self._unjudged = count, loss
        elif self._before is None:
            loss.point = undecided("its output showed no step before")
        elif counts.steps is not None:
            loss.point = _ANOTHER_COUNTER
        else:
            loss.point = _IN_ITS_START
        self._losses.append(loss)
        self._open = loss if self._before is not None else None
        self._offer, self._point, self._began, self._is_a_restart = offer, None, now, True
        self._write(loss)

    def update(self, counts: StepCounts) -> None:
        """Take what the present start has shown so far."""
        if self._has_an_integration:
            return
        if (count := self._counter_in(counts)) and count != self._stored:
            self._stored = count
            with ignoring(OSError):
                documents.write(self._folder.step_count, count, durable=False)
        if self._is_a_restart and self._point is None:
            self._judge(counts)
        if (loss := self._open) is None:
            return
        if count is not None and self._point and count.done >= self._furthest:
            loss.until, self._open = self._back_at(count), None
            self._write(loss)
        elif time.time() - loss.until > _REWRITE_SECONDS:
            self._extend(loss, counts)

    def on_end(self, counts: StepCounts) -> None:
        """Take the last counts of a start that has ended."""
        self.update(counts)
        if self._open is not None:
            self._extend(self._open, counts)

    def _extend(self, loss: _Loss, counts: StepCounts) -> None:
        """Count the time so far, or up to the first step of a counter that cannot be compared."""
        loss.until = time.time()
        if self._point is None and (other := counts.steps) and not self._counter_in(counts):
            loss.point, loss.until = _ANOTHER_COUNTER, other.first_at
        self._write(loss)

    def leave_to_an_integration(self) -> None:
        """Count no more, as the job has turned out to record its own steps."""
        for each in self._losses:
            each.point = None
            self._write(each)
        self._losses, self._open, self._before, self._has_an_integration = [], None, None, True

    def last_lines(self) -> list[str]:
        """Return the totals and the warnings, for the job's end."""
        incidents = [each.recorded() for each in self._losses]
        totals = describe_losses(incidents, sum(each.steps_lost for each in incidents))
        lines = [f"  {'cost':<9} {totals}"] if incidents else []
        return lines + [f"  {'warning':<9} {text}" for text in self._warnings[-3:]]

    def _counter_in(self, counts: StepCounts) -> Count | None:
        """Return the counter of steps, unless it is another than the job had before."""
        is_comparable = self._before is None or self._before.name in counts.counts
        return counts.steps if is_comparable else None

    def _judge(self, counts: StepCounts) -> None:
        before, offer = self._before, self._offer
        after = counts.counts.get(before.name) if before else counts.steps
        if before is None and after is not None and offer and offer.step and counts.is_sure:
            before = replace(after, last=offer.step, earlier_rounds=0)
        if before is None or after is None or not after.last:
            return
        if not (before.stride or after.stride or 1 in (before.first, after.first)):
            return  # until it shows how often it prints a step
        self._point = point = restart_point(before, after, offer, self._first_epoch)
        is_known = point.resume != Resume.UNKNOWN
        steps = max(before.done - point.step, 0) if is_known else 0
        if is_known:
            at_least = "at least " * ((before.stride or after.stride or 1) > 1)
            point = point._replace(text=f"{point.text}; finished steps lost: {at_least}{steps}")
        if (loss := self._unjudged) is not None:
            loss.point, loss.steps, self._unjudged = point, steps, None
            self._write(loss)
        for each in (each for each in self._losses if each.point is _IN_ITS_START):
            each.point = _IN_ITS_START._replace(resume=point.resume)
            self._write(each)
        if not is_known and self._open is not None:  # nor can it be seen to be back
            self._open.until = time.time()
            self._write(self._open)
            self._open = None
        if point.resume in (Resume.ANEW, Resume.EARLIER):
            self._warn(point.text, 0 if loss else steps)
        else:
            self._say(f"raykeep: {point.text}")
            if steps and loss is None:  # they are an earlier launch's, so no incident has them
                self._store_a_warning("went_back", point.text, steps)

    def _warn(self, what: str, steps_in_no_incident: int) -> None:
        advice = "A job that saves checkpoints resumes with --checkpoints and --resume-with"
        if self._offer is not None:
            advice = "The command takes --resume-with, but its code does not go on from there"
        text = f"by its output, {what}. {advice}"
        self._warnings.append(text)
        self._say(f"warning: {text}")
        self._store_a_warning("not_resumed", text, steps_in_no_incident)

    def _store_a_warning(self, kind: str, text: str, steps_lost: int) -> None:
        with ignoring(OSError):
            write_warning(self._folder, 0, JOB, kind, text, step=None, steps_lost=steps_lost)

    def _back_at(self, count: Count) -> float:
        """Return when the job was at its furthest step again, which it may never have printed."""
        beyond, before = count.done - self._furthest, self._before
        paced = next((e for e in (count, before) if e and e.done > e.first), None)
        pace = (paced.last_at - paced.first_at) / (paced.done - paced.first) if paced else 0.0
        return max(count.last_at - beyond * pace, self._began)

    def _write(self, loss: _Loss) -> None:
        with ignoring(OSError):
            write_incident(self._folder, loss.recorded())
