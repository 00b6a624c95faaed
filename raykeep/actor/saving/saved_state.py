"""Lists what a checkpoint or a copy of an actor has to hold."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from raykeep.actor.checking.state_check import Recorded
from raykeep.actor.process.user_object import UserObject
from raykeep.actor.saving import checkpoint_format
from raykeep.checkpoint.joint import RankPart
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.writer import Written
from raykeep.distributed.coordinator import Coordinator
from raykeep.replay.writer import JournalWriter
from raykeep.state.attributes import kept_attributes
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.fingerprint import samples_in
from raykeep.state.plain_values import plain_hashes


class Saved(NamedTuple):
    """What a checkpoint is written from: the actor's own memory, or a copy in the fast tier."""

    part: RankPart
    frozen: set[str]
    live: Mapping[str, Source] | None  # the actor's memory, which must not change meanwhile
    check: Callable[[Written], None] = lambda written: None
    release: Callable[[], None] = lambda: None


def capture_whole(user_object: UserObject, coordinator: Coordinator) -> Capture:
    return require_whole(capture(user_object.actor, user_object.live_objects), coordinator)


def require_whole(captured: Capture, coordinator: Coordinator) -> Capture:
    for key, placed in () if coordinator.size else captured.placed.items():
        if placed.shape != captured.sources[key].shape:
            raise Unsaveable(
                f"{key} is sharded over several processes; create them with `.group(...)`"
            )
    return captured


def part_of(
    user_object: UserObject, writer: JournalWriter, captured: Capture, now: Recorded
) -> RankPart:
    """Return what this process has to write. `now` describes the state that was captured."""
    state = replace(
        writer.state,
        as_saved=now.fingerprint,
        digest_as_saved=now.digest,
        in_state_dicts=samples_in([each for *_, each in captured.own_states]),
    )
    # For a resume at another number of ranks, which says where they had differed.
    attributes = (
        kept_attributes(user_object.actor) | user_object.live_objects.variables()
        if state.is_rank
        else {}
    )
    changed = plain_hashes({n: v for n, v in attributes.items() if n not in captured.unchanged})
    return checkpoint_format.to_part(state, captured, writer.position, changed)
