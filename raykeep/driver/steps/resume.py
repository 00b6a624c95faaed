"""Puts a resumed job back to its last finished step, or to a snapshot if that cannot be reached."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from raykeep.calls.serialization import unpack
from raykeep.change.values import NewSettings
from raykeep.driver.actors import unnamed
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.actors.resumer import CannotReach, lost_until_next_launch
from raykeep.driver.console import say
from raykeep.driver.launch.claim import Claim
from raykeep.driver.steps import driver_state
from raykeep.driver.steps.driver_state import DriverState
from raykeep.driver.steps.mapped_state import with_live_mappings
from raykeep.driver.steps.new_values import NewValues
from raykeep.errors import RaykeepError
from raykeep.history.request import describe_going_back
from raykeep.history.resume_point import ResumePoint
from raykeep.history.truncation import truncate
from raykeep.state import rng
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.states import Check


class Resumed(NamedTuple):
    check: Check | None
    verdict: str  # in words
    steps_lost: int = 0
    went_back: bool = False  # to a snapshot, which may be of the last finished step


def resume(claim: Claim, actors: ActorManager, kept: Mapping[str, Any], total: int) -> Resumed:
    """Restore the actors and `kept`. Nothing stored changes until every actor has recovered."""
    folder, point = claim.folder, claim.resume
    assert point is not None
    new_values = NewValues(claim.chance, claim.on_change)
    _require_everyone(folder, point, actors, kept)
    if point.reason is None and point.mark.step < total:
        say(f"resuming {folder.path} after step {point.mark.step} of {total}")
    elif point.reason is None:
        say(f"{folder.path} has already finished {point.mark.step} steps; nothing to train")

    # The actors and the driver recover in memory, and either may still refuse.
    point = claim.resume = _reachable(claim, actors, point)
    mark, stored = point.mark, driver_state.decode(point.driver_state)
    new_values.begin(NewSettings(claim.settings, claim.changes_to_take(mark)), stored.built)
    notes = _load(folder, stored, kept, new_values)

    # Then the folder is cut there, and last each actor's journal.
    if went_back := point.reason is not None:
        record = point.record(claim.info.launch)
        if point.steps_lost:  # before the warning, which `withdraw_unfinished` finds by this
            claim.update(rollbacks=[*claim.info.rollbacks, record])
        claim.warn("went_back", mark.step, record.reason, steps_lost=point.steps_lost)
    truncate(folder, claim.lease, mark, is_snapshot=went_back, is_new=actors.resumer.has_published)
    info = claim.info_from(mark)
    claim.update(config=info.config, changes=info.changes)
    for change in info.changes[mark.changes :]:
        say(f"a change of course after step {change.step}: {change.describe()}")
    results = actors.resumer.commit(mark, stored.server_calls)
    rng.restore(stored.generators)

    for warning in (*notes, *results.warnings):
        say(warning)
    if point.steps_lost:
        verdict = f"it went back to {describe_going_back(point.finished, mark)}"
        return Resumed(Check.DIFFERS, verdict, point.steps_lost, went_back)
    if actors.names:
        say(f"check of the resume: {results.check or 'none'}; {results.verdict}")
    return Resumed(results.check, results.verdict, 0, went_back)


def _require_everyone(
    folder: RunFolder, point: ResumePoint, actors: ActorManager, kept: Mapping[str, Any]
) -> None:
    mark, states = point.mark, driver_state.decode(point.driver_state).kept
    left_out = (name for name in mark.early if name not in actors.names)
    missing = [f"the actor {name!r}" for name in left_out if name not in mark.stateless]
    missing += [f"run.keep({name!r}, ...)" for name in states if name not in {*kept, *mark.retired}]
    if missing:
        raise RaykeepError(
            f"{folder.path} holds the state of {' and '.join(missing)}, which this script "
            "lacks before run.steps; put that back, or choose a new run folder"
        )


def _reachable(claim: Claim, actors: ActorManager, point: ResumePoint) -> ResumePoint:
    """Return the newest point from `point` back that every actor has recovered to."""
    while True:
        # Rounding could hide the effect of a new setting on the calls that are replayed.
        replays = not snapshots.is_whole(claim.folder, point.mark)
        is_strict = replays and bool(claim.changes_to_take(point.mark))
        try:
            reached = actors.resumer.try_mark(point.mark)
            unnamed.require_certain(actors.roster.names, point.mark, reached.arguments)
            if is_strict and reached.check != Check.IDENTICAL:
                raise CannotReach("the job", point.mark.step, reached.verdict)
        except CannotReach as failure:
            reason = f"{failure.actor}: {failure.reason}"
            if is_strict:
                reason = f"the new settings must not compute finished steps again ({reason})"
            earlier = point.going_back(claim.folder, point.mark.step, reason)
            if earlier is None or not actors.resumer.can_switch_to(earlier.mark):
                raise lost_until_next_launch(claim.folder, claim.info.launch, failure) from None
            point = earlier
        else:
            return point


def _load(
    folder: RunFolder, stored: DriverState, kept: Mapping[str, Any], new_values: NewValues
) -> list[str]:
    """Load the driver's objects, and give them any new settings. Returns what to say of that."""
    consent = folder.path / "overwrite-mapped-files"

    def load(name: str, state: Any) -> None:
        built = kept[name].state_dict()
        kept[name].load_state_dict(with_live_mappings(state, built, name, consent))

    names = [name for name in stored.kept if name in kept]
    for name in names:
        new_values.set_aside(name, kept[name], partial(load, name))
    for name in names:
        with new_values.loading(name):
            load(name, unpack(stored.kept[name]))
    notes = new_values.apply()
    consent.unlink(missing_ok=True)
    return notes
