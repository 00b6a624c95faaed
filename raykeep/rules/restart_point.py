"""Decides, from the steps in a job's output, where a restart has gone on from. Pure functions."""

from typing import NamedTuple

from raykeep.diagnose.log_progress import STEP
from raykeep.diagnose.step_counts import Count
from raykeep.store.states import Resume


class Offer(NamedTuple):
    """The checkpoint that a start was given."""

    path: str
    time: float
    step: int | None = None  # if its name or its files say
    is_of_an_epoch: bool = False


class RestartPoint(NamedTuple):
    resume: Resume
    text: str
    step: int = 0  # that it has gone on after


def undecided(reason: str) -> RestartPoint:
    return RestartPoint(Resume.UNKNOWN, f"where it went on from is not known, as {reason}")


def restart_point(
    before: Count, after: Count, offer: Offer | None, first_epoch: int | None
) -> RestartPoint:
    """Compare one counter before and after a restart. `first_epoch` is that of a fresh start."""
    stride, first = before.stride or after.stride or 1, after.first
    # How far on a first report may be. A throttled bar rises unevenly, and so does a count that is
    # printed at two intervals, as for the loss and for a validation.
    reach = max(2 * stride - 1, min(before.first, before.largest_rise))
    offered = offer.step if offer and offer.step and offer.step <= before.last + reach else None
    # A counter that begins at 0 and now begins at 1 has been set there.
    is_at_its_start = first <= reach and (after.has_shown_zero or not before.has_shown_zero)
    may_count_in_epochs = before.epoch is not None or (offer and offer.is_of_an_epoch)
    if before.earlier_rounds or (may_count_in_epochs and first <= reach):
        if not is_at_its_start or first_epoch is None or after.first_epoch != first_epoch:
            return undecided("its count of steps may begin anew in each epoch")
    elif before.first_epoch == before.epoch != after.first_epoch:
        return undecided("its count of steps may begin anew in each epoch")
    elif is_at_its_start and offer and first > 1 and first > (offered or before.last - 1):
        return undecided(f"it prints its first step, {first}, in either case")
    if is_at_its_start:
        instead = f", and not from {offer.path}" if offer else ""
        return RestartPoint(Resume.ANEW, f"it began again from step 1{instead}")
    step, about = max(first - stride, 0), "about " * (stride > 1)
    if offer and offered and first < offered:
        text = f"it went on after {about}step {step}, which is before {offer.path}"
        return RestartPoint(Resume.EARLIER, text, step)
    if offered and first <= offered + reach:
        step = step if after.name == STEP and stride == 1 else offered
        return RestartPoint(Resume.SEEN, f"it went on from its checkpoint of step {offered}", step)
    return RestartPoint(Resume.SEEN, f"it went on after {about}step {step}", step)
