"""The holder as a real process, with no Ray."""

import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from raykeep.fast_tier import client, messages
from raykeep.probe import orphans
from raykeep.store import documents
from raykeep.store.folder import RunInfo
from raykeep.util import lock
from tests.support.faults import wait_for
from tests.support.runs import run_python
from tests.support.tiers import MIB, NO_HEADROOM, LockedRun, fill, holder_of, wait_until_gone


@pytest.fixture
def run(run_dir):
    with LockedRun(run_dir) as run:
        yield run


def labels(run):
    return set(client.usage(run.folder, 60).files)


def test_only_a_reserve_starts_a_holder(run):
    space = run.space()
    assert (space.open(), space.record("id", [])) == (None, False)
    assert (client.usage(run.folder), client.holder_pid(run.folder)) == (None, None)
    assert client.files(run.folder) == {}


DYING_ACTOR = """
import os, pathlib, sys
from raykeep.fast_tier.client import Space, TierSettings
from raykeep.probe import orphans
from raykeep.store.folder import RunFolder

orphans.mark_descendants(sys.argv[1])
folder = RunFolder(pathlib.Path(sys.argv[1]))
space = Space(folder, TierSettings(), "policy", folder.path / "checkpoints", None, 60)
held = space.reserve(100, 200)
os.pwrite(held.fd, b"state", 10)
space.record(held.id, [{"position": 3}])
os.kill(os.getpid(), 9)
"""


def test_a_copy_outlives_its_actor_the_killing_of_orphans_and_a_stop_signal(run, tmp_path):
    actor = run_python(tmp_path, "-c", DYING_ACTOR, run.folder.path, code=-9).process
    orphans.kill_orphans(actor.pid, str(run.folder.path), {})
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        holder_of(run.folder).send_signal(signal.Signals[name])
    with run.space().open() as held:
        assert (os.pread(held.fd, 5, 10), held.size) == (b"state", 100)
        assert held.index == [{"position": 3}]
        assert not os.get_inheritable(held.fd)


def test_a_file_grows_with_its_bytes_and_any_index(run):
    first = fill(space := run.space())
    assert space.record(first.id, index := [{"position": n} for n in range(50_000)])
    with space.reserve(3 * MIB, 0) as grown, space.reserve(1, 0) as same:
        assert (grown.id, same.size, grown.index) == (first.id, 3 * MIB, index)
        assert os.pread(grown.fd, 2, MIB - 1) == b"x\0"
    assert client.usage(run.folder, 60).files["policy"].size == pytest.approx(MIB, rel=1)


def test_an_older_process_is_refused_even_if_it_connects_again_or_late(run):
    late, old, new = run.space(), run.space(), run.space()
    assert late.open() is None
    held = fill(old)
    with new.open():
        old.close()
    for each in (old, late):
        assert (each.reserve(1, 1), each.record(held.id, [])) == (None, False)
    with client.files(run.folder)["policy"] as seen:  # which takes no ownership
        assert seen.index == [{"position": 5}]
    assert (new.record(held.id, []), new.record("another", [])) == (True, False)


def test_actors_that_start_together_share_one_holder(run):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, [run.space(f"policy/{n}") for n in range(8)]))
    assert len(labels(run)) == 8


def test_a_file_on_the_disk_has_no_name(run, tmp_path):
    (local := tmp_path / "local").mkdir()
    assert not fill(run.space(monitor=NO_HEADROOM, local_dir=local)).in_memory
    usage = client.usage(run.folder, 60)
    assert (usage.files["policy"].directory, usage.in_memory) == (str(local), 0)
    assert usage.reason.startswith("memory had 0 MiB free")
    assert list(local.iterdir()) == []


def test_with_no_room_anywhere_it_says_why(run, tmp_path):
    assert run.space(monitor=NO_HEADROOM, local_dir=tmp_path / "absent").reserve(1, 1) is None
    assert "absent does not exist" in client.usage(run.folder, 60).reason


def test_a_killed_holder_is_replaced_by_an_empty_one(run):
    first = fill(space := run.space())
    (holder := holder_of(run.folder)).kill()
    wait_until_gone(holder)
    with space.reserve(MIB, MIB) as second:
        assert (second.id != first.id, second.index) == (True, [])
    assert not space.record(first.id, [])


def test_a_stuck_holder_is_waited_for_once_and_can_be_ended(run):
    fill(run.space())
    (holder := holder_of(run.folder)).suspend()
    wait_for(lambda: holder.status() == "stopped", "it to stop")
    space = run.space("other", timeout=0.05)
    assert (space.reserve(1, 1), client.usage(run.folder, 0.05)) == (None, None)
    client.end(run.folder, 0.05)
    wait_until_gone(holder)
    assert (space.reserve(1, 1), client.holder_pid(run.folder)) == (None, None)


def test_a_bad_request_ends_only_its_connection(run):
    fill(run.space())
    for request in (b"not JSON\n", b"[]\n", b"{}\n", b'{"do": "own"}\n'):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(messages.address_of(run.folder))
            connection.sendall(request)
            assert connection.recv(1) == b""
    assert labels(run) == {"policy"}


@pytest.mark.parametrize("how", ["asked", "unlocked", "deleted", "replaced"])
def test_at_its_end_even_a_file_that_is_open_is_freed(run, how):
    fill(space := run.space())
    holder = holder_of(run.folder)
    with space.open() as held:
        if how == "asked":
            client.end(run.folder, 60)
        elif how == "unlocked":
            run.lock.release()
        else:
            shutil.rmtree(run.folder.path)
            if how == "replaced":
                run.enter_context(LockedRun(run.folder.path))
        wait_until_gone(holder)
        assert os.fstat(held.fd).st_size == 0


@pytest.mark.parametrize("how", ["the supervisor ends", "the run is over"])
def test_under_a_supervisor_it_outlives_the_driver_until(run, tmp_path, how):
    supervisor = lock.acquire(path := tmp_path / "supervisor.lock", 5)
    run.callback(supervisor.release)
    fill(run.space(supervisor_lock=path))
    holder = holder_of(run.folder)
    run.lock.release()
    with pytest.raises(psutil.TimeoutExpired):
        holder.wait(1.1)
    if how == "the supervisor ends":
        supervisor.release()
    else:
        documents.write(run.folder.info, RunInfo(1, "finished", 1))
    wait_until_gone(holder)


def test_it_drops_the_files_of_actors_that_will_not_come_back(run):
    checkpoints = {"moved": 6, "restarting": 5, "connected": 6, "removed": None}
    for label, position in checkpoints.items():
        fill(space := run.space(label), position=5)
        if position is None:
            run.folder.actor(label).path.rmdir()
        else:
            run.folder.actor(label).history.checkpoint(position).mkdir(parents=True)
        if label != "connected":
            space.close()
    wait_for(lambda: not labels(run) & {"moved", "removed"}, "it to drop them")
    assert labels(run) == {"restarting", "connected"}


GUARDED_DRIVER = """
import os, pathlib, sys
from raykeep.store.folder import RunFolder
from tests.support.tiers import LockedRun, fill, holder_of

run = LockedRun(pathlib.Path(sys.argv[1]))
guard = RunFolder(pathlib.Path(os.environ["RAYKEEP_SUPERVISOR"]))
space = run.space(supervisor_lock=guard.supervisor_lock)
if (held := space.open()) is None:
    fill(space)
    os.kill(os.getpid(), 9)
print(holder_of(run.folder).pid, held.index)
"""


def test_a_supervisor_spares_it_between_attempts_and_not_after_the_last(run_dir, tmp_path):
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts", 1, "--"
    job = run_python(tmp_path, *guard, sys.executable, "-c", GUARDED_DRIVER, run_dir)
    pid, index = job.stdout.strip().split(" ", 1)
    assert index == "[{'position': 5}]"
    wait_for(lambda: not client.is_holder(int(pid)), "the holder to end")
