"""Lays out an actor's checkpoint: the state's blocks, and one pickle that says how they fit."""

from raykeep.actor.saving import stored_values
from raykeep.calls.serialization import Packed
from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.joint import RankPart
from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.reader import Checkpoint
from raykeep.errors import Refused
from raykeep.replay.state import ReplayState
from raykeep.state import cuts
from raykeep.state.capture import Capture
from raykeep.state.rng import RngStates
from raykeep.store.folder import History
from raykeep.upgrades.actor_checkpoint import FORMAT
from raykeep.util.log import ignoring

_PICKLE_KEY = "@book"
COPY = "copy"  # in a layout, the token of the copy in the fast tier that it was written from


def to_part(
    state: ReplayState, captured: Capture, position: int, changed: dict[str, str | None]
) -> RankPart:
    """Return what this process has to write. `changed` has hashes of its plain attributes."""
    skeleton, refs = stored_values.with_refs_apart(captured.skeleton)
    state.version_pins.pin(skeleton.versions, position + 1)
    pickled = stored_values.pickled(_PICKLE_KEY, (state.to_fields(), skeleton))
    layout = {
        "actor": FORMAT.version,
        "step": max(state.marks, default=0),
        "blocks": captured.blocks,
        **captured.for_export,
        cuts.LAYOUT_KEY: captured.listed_cuts,
        "changed": changed,
        "zero": captured.zero_notes,
    }
    return RankPart({**pickled, **refs, **captured.sources}, captured.placed, layout)


def read_replay_state(
    checkpoint: Checkpoint, budget: int, *, is_rank: bool = False
) -> tuple[ReplayState, Packed]:
    """Return a checkpoint's replay state, and the skeleton of the user's state."""
    version = FORMAT.check(checkpoint.manifest.layout.get("actor"), checkpoint.folder)
    stored = stored_values.unpickled(checkpoint, _PICKLE_KEY, budget)
    fields, skeleton = FORMAT.upgrade(stored, version, checkpoint.folder)
    return ReplayState.from_fields(fields, is_rank=is_rank), skeleton


def initial_rng_states(history: History, budget: int) -> RngStates:
    """Return the RNG states that the first `__init__` began with, if a checkpoint has them."""
    for position in history.checkpoints():
        with ignoring(Damaged, Refused):  # which the resume then reports
            path = history.checkpoint(position)
            if history.rank < read_manifest(path).layout.get("parts", 1):
                state, _ = read_replay_state(Checkpoint(path, history.rank, whole=False), budget)
                return next(iter(state.setup_calls.setups.values())).before
    return {}
