"""Versions as patches, through the real sender and without Ray."""

import os
import random

import pytest
import torch

from raykeep.checkpoint import CheckpointError, delta, reader
from raykeep.checkpoint.joint import RankPart
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.tree import Flattened
from raykeep.distributed.coordinator import Coordinator
from raykeep.store.lease import Lease
from raykeep.util import disk
from raykeep.weights.sender import FolderSender
from raykeep.weights.versions import Version
from tests.support.states import assert_same

BUDGET = 8 << 20


class Versions:
    """Only the newest is kept, so each must be whole by itself."""

    def __init__(self, folder, dtype="bfloat16"):
        (folder / "lease").mkdir()
        self.folder, self.dtype, self.count = folder, dtype, 0
        self.sender = FolderSender(
            folder, folder / "retired", BUDGET, Lease(folder / "lease"), durable=False
        )

    def publish(self, state):
        flat, previous = Flattened(state, dtype=self.dtype), self.name if self.count else None
        self.count += 1
        part = RankPart(flat.sources, {}, flat.layout())
        self.sender.send(self.name, previous, part, Coordinator(), {})
        disk.remove_tree(self.folder / str(previous))

    @property
    def name(self):
        return str(self.count)

    def files(self, pattern):
        return sorted((self.folder / self.name).glob(pattern), key=os.path.getmtime)

    def newest(self):
        return Version(self.name, str(self.folder), BUDGET)

    def load(self, state):
        return self.newest().load(state)


def weights(device="cpu"):
    torch.manual_seed(0)
    shapes = {"large": (1500, 1001), "odd": (33, 7), "one": (), "none": (0, 3)}
    return {name: torch.randn(shape, device=device) for name, shape in shapes.items()}


def nudge(state, share=0.01):
    for each in state.values():
        each.add_(torch.rand(each.shape, device=each.device) < share)


def cast(state, dtype=torch.bfloat16):
    return {name: each.to("cpu", dtype, copy=True) for name, each in state.items()}


@pytest.fixture
def reads(monkeypatch):
    """The reads of whole arrays' bytes, as against those of patches."""
    seen, read_range = [], reader.read_range
    monkeypatch.setattr(reader, "read_range", lambda *a, **k: seen.append(a) or read_range(*a, **k))
    return seen


def test_a_step_writes_and_reads_only_what_changed(tmp_path, device, reads):
    versions, state = Versions(tmp_path), weights(device)
    engines = [
        {n: torch.zeros_like(t, dtype=d) for n, t in state.items()}
        for d in (torch.bfloat16, torch.float32)
    ]
    for step in range(4):
        versions.publish(state)
        for engine in engines:
            reads.clear()
            assert_same(cast(versions.load(engine)), cast(state))
            assert bool(reads) == (step == 0)
        nudge(state)
    (whole,) = versions.files("*.safetensors")
    shares = [each.stat().st_size / whole.stat().st_size for each in versions.files("*.patch")]
    assert shares == pytest.approx([0.02] * 3, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.complex128])
def test_any_bits_reach_a_reader_whatever_it_held(tmp_path, dtype):
    """Random bytes include every kind of NaN, and both zeros."""
    chance, versions = random.Random(0), Versions(tmp_path, None)
    sizes = [16 * chance.choice([1, 3, 5000, 70001, 140000]) for _ in range(5)]
    raw = {str(n): torch.randint(256, (size,), dtype=torch.uint8) for n, size in enumerate(sizes)}
    state = {name: each.view(dtype) for name, each in raw.items()}
    follower, straggler = ({n: torch.zeros_like(t) for n, t in state.items()} for _ in range(2))
    for step in range(8):
        for each in raw.values():
            places = [chance.choice([0, -1, chance.randrange(len(each))]) for _ in range(step % 4)]
            each[places] += 1
        versions.publish(state)
        assert_same(versions.load(follower), state)
        assert_same(versions.load({}), state)
        if step % 3 == 0:
            assert_same(versions.load(straggler), state)
    assert len(versions.files("*.patch")) == 7


@pytest.mark.parametrize(
    ("share", "lengths"),
    [(0.0001, [0, 1, 2, 3, 4, 0, 1]), (0.1, [0, 1, 2, 3, 0, 1, 2]), (0.9, [0] * 7)],
)
def test_a_chain_is_bounded_in_length_and_in_bytes(tmp_path, monkeypatch, share, lengths):
    monkeypatch.setattr(delta, "LONGEST_CHAIN", 4)
    versions, state, found = Versions(tmp_path), weights(), []
    for _ in lengths:
        nudge(state, share)
        versions.publish(state)
        found.append(len(versions.files("*.patch")))
        assert_same(versions.load({}), cast(state))
    assert found == lengths


@pytest.mark.parametrize(
    ("pattern", "at"), [("*.safetensors", -9), ("*.patch", 9), ("*.patch", -9)]
)
def test_damage_is_refused_and_the_next_version_does_not_inherit_it(tmp_path, pattern, at):
    versions, state = Versions(tmp_path), weights()
    for _ in range(3):
        nudge(state)
        versions.publish(state)
    data = bytearray((path := versions.files(pattern)[0]).read_bytes())
    data[at] ^= 4
    path.write_bytes(data)
    # Zeros, since new memory may hold the right bytes from before, and then nothing is read.
    zeros = {name: torch.zeros_like(each) for name, each in cast(state).items()}
    for read in (lambda: versions.load(zeros), lambda: Checkpoint(path.parent).verify(BUDGET)):
        with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
            read()
    versions.publish(state)
    assert (versions.files("*.patch"), os.listdir(tmp_path / "lease")) == ([], [])
    assert_same(versions.load({}), cast(state))


def test_another_shape_or_a_disk_without_links_gets_a_whole_version(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    versions, state = Versions(tmp_path), weights()
    versions.publish(state)
    state["odd"] = state["odd"].T
    for _ in range(2):
        versions.publish(state)
        assert versions.files("*.patch") == []
        assert_same(versions.load({}), cast(state))
        monkeypatch.setattr(os, "link", refuse)


def test_changes_are_listed_only_for_the_version_just_before(tmp_path):
    versions, state, checksums = Versions(tmp_path), weights(), []
    for _ in range(3):
        held = cast(state)
        nudge(state)
        versions.publish(state)
        checksums.append(versions.newest().checksum())
    assert versions.newest().changes(checksums[0]) is None
    for name, positions, values in versions.newest().changes(checksums[1]):
        assert len(positions) < 0.02 * held[name].numel() + 3
        held[name].view(-1)[positions] = values
    assert_same(held, cast(state))


def test_only_floating_point_weights_are_cast(tmp_path):
    norm, versions = torch.nn.BatchNorm1d(3), Versions(tmp_path)
    versions.publish({"norm": norm, "ids": torch.arange(3), "table": torch.ones(2).numpy()})
    found = versions.load({})
    kinds = [found["norm"]["weight"], found["norm"]["running_var"], found["ids"], found["table"]]
    assert [str(each.dtype) for each in kinds] == [
        "torch.bfloat16",
        "torch.float32",
        "torch.int64",
        "float32",
    ]


def test_a_whole_version_is_written_over_a_retired_one_that_nothing_else_links(tmp_path):
    sender, inodes = Versions(tmp_path).sender, []
    sender.retired.mkdir()
    for n, size in enumerate([9000, 5000, 7000]):
        flat, path = Flattened(state := {"w": torch.randn(size)}), tmp_path / f"a.{n}"
        sender.send(path.name, None, RankPart(flat.sources, {}, flat.layout()), Coordinator(), {})
        assert_same(Version(path.name, str(tmp_path), BUDGET).load({}), state)
        (shard,) = path.glob("*.safetensors")
        inodes.append(shard.stat().st_ino)
        if n == 1:
            os.link(shard, tmp_path / "in a checkpoint")
        path.rename(sender.retired / path.name)
    assert inodes[0] == inodes[1] != inodes[2]
    assert os.listdir(sender.retired) == ["a.2"]
