import errno
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from raykeep import checkpoint
from raykeep.checkpoint import CheckpointError, writer
from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.tree import Flattened
from tests.support.faults import on_small_disk


@pytest.fixture
def saved(tmp_path):
    checkpoint.save({"a": torch.ones(600_000), "b": torch.ones(3)}, tmp_path / "c")
    return tmp_path / "c"


def blank():
    return {"a": torch.zeros(600_000), "b": torch.zeros(3)}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard: flip(shard, 2_000_000), "checksum of a does not match"),
        (lambda shard: flip(shard, -1), "checksum of b does not match"),
        (lambda shard: flip(shard, 20), "its header"),
        (lambda shard: os.truncate(shard, 5000), "has 5000 bytes"),
        (lambda shard: shard.unlink(), "is missing"),
    ],
)
def test_a_damaged_shard_is_named(saved, damage, words):
    (shard,) = saved.glob("*.safetensors")
    damage(shard)
    with pytest.raises(CheckpointError, match=f"{shard.name}.*{words}"):
        checkpoint.load(blank(), saved)


def test_a_flipped_bit_anywhere_in_the_manifest_is_refused(saved):
    manifest = saved / "manifest.json"
    for at in range(manifest.stat().st_size):
        flip(manifest, at)
        with pytest.raises(CheckpointError, match=r"manifest\.json"):
            checkpoint.load({}, saved)
        flip(manifest, at)


def test_a_later_format_is_refused(saved):
    manifest = saved / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        checkpoint.load(blank(), saved)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"b": torch.zeros(4)}, r"b is of shape \(4,\)"),
        ({"c": torch.zeros(1)}, "c is present in the state but missing"),
        ({"b": {"inner": torch.zeros(3)}}, "b is a dict"),
    ],
)
def test_a_misfit_is_refused_before_any_tensor_changes(saved, change, words):
    state = blank() | change
    with pytest.raises(CheckpointError, match=words):
        checkpoint.load(state, saved)
    assert not state["a"].any()


@pytest.mark.parametrize(
    ("state", "budget", "words"),
    [
        ({"x": {"lock": threading.Lock()}}, "64MiB", "x.lock cannot be saved"),
        ({"x": torch.ones(1, device="meta")}, "64MiB", "x cannot be staged.*meta"),
        ({}, "plenty", "not a size"),
        ({}, 64, "below the minimum"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, state, budget, words):
    with pytest.raises(CheckpointError, match=words):
        checkpoint.save(state, tmp_path / "c", budget)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(CheckpointError, match="not a raykeep checkpoint"):
        checkpoint.save(blank(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_saving_again_replaces_the_shards_and_keeps_the_users_files(saved):
    (saved / "notes.safetensors").write_text("mine")
    checkpoint.save(blank(), saved)
    assert not checkpoint.load({}, saved)["a"].any()
    assert len(list(saved.iterdir())) == 3
    assert list(saved.parent.iterdir()) == [saved]


def test_a_failed_write_leaves_the_earlier_checkpoint(saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot save .*File too large"):
            checkpoint.save(blank(), saved, "1MiB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint.load({}, saved)["a"].all()
    assert list(saved.parent.iterdir()) == [saved]


# Forks a save for each file operation in it, and kills the fork just before that operation.
KILL_AT_EACH_OPERATION = """
import itertools, os, signal, sys, torch
from raykeep.checkpoint import load, save
torch.set_num_threads(1)
for replacing in (False, True):
    for point in itertools.count():
        path = f"{sys.argv[1]}/{replacing}-{point}"
        if replacing:
            save({"a": torch.zeros(300_000), "n": 0}, path)
        if (pid := os.fork()) == 0:
            seen = itertools.count()
            def lethal(real):
                def call(*args, **kwargs):
                    if next(seen) == point:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args, **kwargs)
                return call
            for name in "pwrite fsync rename replace unlink rmdir".split():
                setattr(os, name, lethal(getattr(os, name)))
            save({"a": torch.ones(300_000), "n": 1}, path, "2MiB")
            os._exit(0)
        status = os.waitpid(pid, 0)[1]
        state = load({}, path) if replacing or os.path.exists(path) else None
        assert state is None or (state["a"] == state["n"]).all()
        print(replacing, status, state and state["n"], flush=True)
        if status == 0:
            break
"""


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path):
    command = [sys.executable, "-c", KILL_AT_EACH_OPERATION, tmp_path]
    outcomes = set(subprocess.check_output(command, text=True).splitlines())
    killed = int(signal.SIGKILL)
    assert outcomes == {
        *(f"False {killed} None", f"False {killed} 1", "False 0 1"),
        *(f"True {killed} 0", f"True {killed} 1", "True 0 1"),
    }


FULL_DISK = """
import os, sys, torch
from raykeep.checkpoint import CheckpointError, load, save
path = sys.argv[1] + "/c"
save({"a": torch.ones(1 << 20)}, path)
try:
    save({"a": torch.zeros(1 << 20)}, path)
except CheckpointError as error:
    print(error)
print(load({}, path)["a"].all().item(), os.listdir(sys.argv[1]), len(os.listdir(path)))
"""


@pytest.mark.slow
def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint(tmp_path):
    command = [*on_small_disk(tmp_path, "6m"), sys.executable, "-c", FULL_DISK, tmp_path]
    assert subprocess.check_output(command, text=True).splitlines() == [
        f"cannot save {tmp_path}/c: No space left on device",
        "True ['c'] 2",
    ]


@pytest.mark.parametrize("call", ["pwrite", "fsync", "ftruncate", "rename", "replace"])
def test_an_io_error_leaves_the_earlier_checkpoint(saved, monkeypatch, call):
    def fail(*args):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patched:
        # Python 3.10's Path keeps its own reference to the functions of os.
        patched.setattr(Path if hasattr(Path, call) else os, call, fail)
        with pytest.raises(CheckpointError, match=r"cannot save .*Input/output error"):
            checkpoint.save(blank(), saved, "1MiB")
    assert checkpoint.load({}, saved)["a"].all()
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_system_without_direct_io_gives_the_same_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "takes_direct_io", lambda folder: False)
    state = {"a": torch.randn(600_001)}
    checkpoint.save(state, tmp_path / "c", "1MiB")
    assert torch.equal(checkpoint.load({}, tmp_path / "c")["a"], state["a"])


def test_unchanged_tensors_are_linked_and_outlive_their_first_checkpoint(tmp_path):
    frozen, moving = torch.randn(1_000_000), torch.randn(3_000_000)
    paths = [tmp_path / str(n) for n in range(3)]
    for n, path in enumerate(paths):
        moving[-1] = n
        flat = Flattened({f"frozen{n}": frozen, "moving": moving})
        write_checkpoint(path, flat.sources, flat.layout(), 1 << 24, WriteOptions(paths[:n]))
    sizes = {shard.stat().st_nlink: shard.stat().st_size for shard in paths[2].glob("*.safe*")}
    assert sizes == {2: 4096 + frozen.nbytes, 1: 4096 + moving.nbytes}
    for shard in paths[1].iterdir():
        shard.unlink()
    state = checkpoint.load({}, paths[2])
    assert torch.equal(state["frozen2"], frozen)
    assert torch.equal(state["moving"], moving)
