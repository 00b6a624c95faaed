import pytest

from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.errors import CheckpointError
from raykeep.checkpoint.staging import Blob
from raykeep.driver.launch.claim import claimed
from raykeep.store.folder import RunFolder
from raykeep.store.journal import Journal, read_segment, segment_path
from raykeep.store.lease import Fenced, Lease


@pytest.fixture
def folder(run_dir):
    with claimed(RunFolder(run_dir), None) as claim:
        yield claim.folder


@pytest.mark.parametrize("before", [[], [b"one"]])
def test_a_replaced_writer_cannot_change_the_journal(folder, before):
    path = folder.actor("a").history.journal
    old = Journal(path, Lease.for_actor(folder, 1, "a", 1))
    for record in before:
        old.append(record)
    new = Journal(path, Lease.for_actor(folder, 1, "a", 2))
    new.append(b"new")
    for action in (lambda: old.append(b"stale"), old.start_segment):
        with pytest.raises(Fenced):
            action()
    last = Journal(path, Lease.for_actor(folder, 1, "a", 3))
    assert [record for _, record in last.read(0)] == [*before, b"new"]
    assert b"stale" not in read_segment(path, 0)


def test_nor_commit_or_remove_a_checkpoint(folder):
    def draft(lease):
        path = lease.scratch("checkpoint")
        write_checkpoint(path, {"a": Blob(b"a")}, {}, 1 << 20, WriteOptions(make_parents=False))
        return path

    old = Lease.for_actor(folder, 1, "a", 1)
    ready = draft(old)
    new = Lease.for_actor(folder, 1, "a", 2)
    new.put(draft(new), folder.versions / "new")
    with pytest.raises(Fenced):
        old.put(ready, folder.versions / "stale")
    with pytest.raises(Fenced):
        old.remove(folder.versions / "new")
    with pytest.raises(CheckpointError):
        draft(old)
    assert [path.name for path in folder.versions.iterdir()] == ["new"]


@pytest.mark.parametrize(("launch", "incarnation"), [(1, 1), (0, 3)])
def test_one_that_wakes_before_it_has_a_lease_gets_none(folder, launch, incarnation):
    current = Lease.for_actor(folder, 1, "a", 2)
    with pytest.raises(Fenced):
        Lease.for_actor(folder, launch, "a", incarnation)
    assert current.is_held()


@pytest.mark.parametrize("lost", [slice(0, 4096), slice(4096, 8192)])
def test_a_record_with_a_page_that_a_dead_node_never_sent_is_a_torn_tail(folder, lost):
    path, lease = folder.actor("a").history.journal, Lease.for_actor(folder, 1, "a", 1)
    journal = Journal(path, lease, several_nodes=True)
    journal.append(b"whole")
    start = journal.segment_bytes
    journal.append(b"x" * 20_000)
    data = bytearray(segment_path(path, 0).read_bytes())
    data[start + lost.start : start + lost.stop] = bytes(4096)
    segment_path(path, 0).write_bytes(data)
    assert Journal(path, lease, several_nodes=True).position == 1
