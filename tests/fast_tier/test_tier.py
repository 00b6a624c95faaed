"""Where files go and when they are given up, on a node whose free memory and disk a test sets."""

import os

import pytest

from raykeep import RaykeepError
from raykeep.fast_tier import disks, rules
from raykeep.fast_tier.tier import Tier
from raykeep.store.folder import RunFolder
from raykeep.util.memory import NodeMemory
from tests.support.faults import wait_for
from tests.support.tiers import GIB, MIB


class Node:
    """30 GiB of memory and 80 GiB of disk. The files are real, and sparse."""

    def __init__(self, path):
        self.memory, self.disk = 30 * GIB, 80 * GIB
        self.tier = Tier(RunFolder(path), self._memory, self._disk)
        self.tier.local_dir = path

    def _memory(self, _):
        return NodeMemory(30 * GIB, 30 * GIB - self.memory, "machine", None, self.memory)

    def _disk(self, *_):
        return rules.on_disk(80 * GIB - self.disk, self.disk, 0)

    def place(self, label, size, expected=0):
        file = self.tier.reserve(label, size, expected)
        return file and ("disk" if file.directory else "memory")


@pytest.fixture
def node(tmp_path):
    yield (node := Node(tmp_path))
    for file in node.tier.files().values():
        file.free()


def test_what_is_promised_to_others_counts_as_taken(node):
    assert [node.place(label, MIB, 9 * GIB) for label in "abc"] == ["memory", "memory", "disk"]
    assert (node.place("d", MIB, 2 * GIB), node.place("e", 1)) == ("memory", "disk")
    assert (node.place("f", MIB, 57 * GIB), node.place("g", MIB, 55 * GIB)) == (None, "disk")
    assert "too little to take 66.0 GiB and leave 15.0 GiB" in node.tier.reason()


def test_a_file_that_may_not_grow_in_memory_begins_again_on_the_disk(node):
    first = node.tier.reserve("a", MIB, MIB)
    first.index = [{"position": 1}]
    node.memory = 8 * GIB  # too little to take more, and enough to keep it
    node.tier.watch_memory()
    assert node.tier.reserve("a", MIB, GIB) is first
    second = node.tier.reserve("a", 2 * MIB, 0)
    assert (first.is_gone, second.id != first.id, second.index) == (True, True, [])
    node.memory = 30 * GIB
    assert (node.place("a", GIB), node.tier.files()) == ("disk", {"a": second})


def test_memory_is_given_up_for_good_even_while_an_actor_has_it_open(node):
    fds = [node.tier.reserve(label, MIB, MIB).duplicate() for label in "ab"]
    for fd in fds:
        os.pwrite(fd, b"x" * MIB, 0)
    assert node.place("large", 25 * GIB) == "disk"
    node.memory = 6 * GIB - 1
    node.tier.watch_memory()
    assert list(node.tier.files()) == ["large"]
    wait_for(lambda: not any(os.fstat(fd).st_blocks for fd in fds), "them to be freed")
    list(map(os.close, fds))
    node.memory = 30 * GIB
    assert node.place("a", MIB) == "disk"
    assert node.tier.reason() == "it gave memory up when the node had 6.0 GiB of headroom left"


def test_a_filling_disk_is_given_up_and_taken_again_once_it_has_ample_room(node):
    node.memory = 0
    assert node.place("a", MIB) == "disk"
    for free, kept in ((11, True), (9, False)):
        node.disk = free * GIB
        node.tier.watch_disk()
        assert bool(node.tier.files()) == kept
    assert "up when that had 9.0 GiB left" in node.tier.reason()
    node.disk = 14 * GIB
    assert node.place("a", MIB) is None
    node.disk = 16 * GIB
    assert node.place("a", MIB) == "disk"


def test_rays_threshold_is_the_ceiling_and_a_small_node_keeps_a_fixed_margin():
    assert rules.in_memory(NodeMemory(900 * GIB, 5 * GIB, "", 15 * GIB, 10 * GIB))[1:] == (
        5 * GIB,
        3 * GIB,
    )
    assert rules.in_memory(NodeMemory(GIB, 0, "", None, GIB))[1:] == (512 * MIB, 256 * MIB)


def test_the_run_folders_disk_keeps_room_for_a_checkpoint(tmp_path):
    assert disks.room(tmp_path, tmp_path / "a/run", 1 << 60).floor == 1 << 60
    assert disks.room(tmp_path, tmp_path / "/dev/run", 1 << 60).floor < 1 << 60


def test_it_looks_more_often_near_the_floor_and_with_more_cores():
    pauses = [
        rules.pause(rules.Room(free * GIB, 0, 8 * GIB), cores)
        for free, cores in ((108, 2), (108, 100), (9, 2), (8, 2))
    ]
    assert pauses == [0.5, 0.25, 0.125, 0.005]


def test_a_file_with_no_owner_is_kept_for_half_an_hour():
    assert [rules.is_abandoned([3], [3], minutes * 60) for minutes in (29, 31)] == [False, True]


@pytest.fixture
def mounts(tmp_path):
    def with_(*kinds):
        lines = [f"1 1 0:1 / {point} rw shared:1 - {kind} a rw\n" for point, kind in kinds]
        (path := tmp_path / "mountinfo").write_text("".join(["1 1 0:1 / / rw - ext4 a\n", *lines]))
        return path

    return with_


@pytest.mark.parametrize(
    ("kind", "words"),
    [("tmpfs", "is in memory"), ("nfs4", "is on a network"), ("fuse.gcsfuse", "is on a network")],
)
def test_a_directory_that_is_no_local_disk_is_passed_over_or_refused(
    tmp_path, mounts, monkeypatch, kind, words
):
    (path := tmp_path / "a mount/below").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(path)
    point = f"{tmp_path}/a\\040mount"
    monkeypatch.setenv("TMPDIR", str(path))
    assert disks.directory(None, mounts((point, kind), (point, "xfs"))) == path
    assert str(disks.directory(None, mounts((point, kind)))) == "/var/tmp"
    with pytest.raises(RaykeepError, match=f"local_dir {link} {words}"):
        disks.directory(link, mounts((point, kind)))
    with pytest.raises(RaykeepError, match=f"and /var/tmp {words}.*set local_dir"):
        disks.directory(None, mounts(("/", kind)))
