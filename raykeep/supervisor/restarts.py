"""Counts a supervisor's restarts, and decides whether a failure gets another."""

from dataclasses import dataclass, field

from raykeep.supervisor.attempt_result import reason_to_give_up

FORGIVEN_SECONDS = 3600.0


@dataclass(frozen=True)
class Failure:
    """An attempt that has ended badly, and how far the job had got."""

    time: float
    cause: str
    error: str = ""
    step: int | None = None  # that the run has finished or the output shows, if either is known
    checkpoint: float = 0.0  # when the newest was written, for a job that keeps no run
    run: str = ""  # its folder, as a command may train several in turn

    @property
    def follows_progress(self) -> bool:
        return bool(self.step or self.checkpoint)

    def is_beyond(self, earlier: "Failure") -> bool:
        """Say whether the job has got further than it had at an earlier failure."""
        if self.run != earlier.run:
            return True
        if self.step and earlier.step:
            return self.step > earlier.step
        return bool(self.step) or self.checkpoint > earlier.checkpoint

    def repeats(self, earlier: "Failure") -> bool:
        """Say whether it is the same error at the same step.

        A job that goes back to a checkpoint may fail at an earlier step, which is another failure.
        """
        is_earlier = self.step and earlier.step and self.step < earlier.step
        return self.cause == earlier.cause and not (is_earlier or self.is_beyond(earlier))


@dataclass
class Restarts:
    """A restart counts against the budget until the job has gone on for an hour, and got further.

    So a long run never uses its budget up on old failures, and one that keeps failing does.
    """

    budget: int
    _counted: list[Failure] = field(default_factory=list)
    _steps_at_deaths: list[int] = field(default_factory=list)

    @property
    def used(self) -> int:
        return len(self._counted)

    def after_a_rollback(self) -> None:
        self._steps_at_deaths.clear()

    def first_try_of(self, failure: Failure) -> Failure | None:
        """Return the earlier try, if this failure has come back."""
        return next(filter(failure.repeats, reversed(self._counted)), None)

    def take_one(self, failure: Failure) -> str | None:
        """Count a restart for this failure, or return why none is left."""
        self._counted = [
            each
            for each in self._counted
            if failure.time - each.time < FORGIVEN_SECONDS or not failure.is_beyond(each)
        ]
        if failure.step is not None:
            self._steps_at_deaths.append(failure.step)
        reason = reason_to_give_up(self.used, self.budget, self._steps_at_deaths)
        if reason is None:
            self._counted.append(failure)
        return reason
