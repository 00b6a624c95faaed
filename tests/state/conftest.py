import pytest
import torch

from raykeep.checkpoint.commit import write_checkpoint
from raykeep.checkpoint.reader import Checkpoint
from raykeep.state import fingerprint, restore, trees
from raykeep.state.blocks import LoadedBlocks
from raykeep.state.capture import capture
from raykeep.state.live_objects import LiveObjects


@pytest.fixture
def revive(tmp_path):
    """Builds an object, changes it, and restores its checkpoint into a second new one."""

    def built(cls, seed):
        torch.manual_seed(seed)
        actor, live_objects = cls(), LiveObjects(hold=False)
        live_objects.add_new(actor, {}, {})
        return actor, live_objects

    def revive(cls, change, into=None, before_restore=lambda new: None, compare=False):
        old, live_objects = built(cls, 0)
        change(old)
        state = capture(old, live_objects)
        saved = fingerprint.take(old, live_objects).fingerprint
        write_checkpoint(tmp_path / "c", state.sources, {"blocks": state.blocks}, 1 << 22)
        new, live_objects = built(into or cls, 1)
        before_restore(new)
        checkpoint = Checkpoint(tmp_path / "c")
        blocks = LoadedBlocks(live_objects, checkpoint, 1 << 22, settle_files=lambda _: set())
        restore.restore(new, blocks, state.skeleton)
        if compare:
            assert not trees.changes(fingerprint.take(new, live_objects).fingerprint, saved)
        return old, new

    return revive
