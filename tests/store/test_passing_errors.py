"""An I/O error that passes is retried, and one that stays is not taken for damage."""

import errno
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import raykeep
from raykeep.checkpoint.commit import WriteOptions, write_checkpoint
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.tensors import TensorSource
from tests.support.local_job import LocalJob


class Adder(raykeep.KeptActor):
    transient = ("*:failing.*",)  # which stands for the disk

    def __init__(self):
        self.table = torch.zeros(1000)

    def add(self):
        self.table += 1
        return self.table[0].item()


def failing(monkeypatch, owner, name, number, fails):
    real = getattr(owner, name)

    def function(*args, **kwargs):
        if fails():
            raise OSError(number, os.strerror(number))
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, function)


@pytest.fixture
def job(run_dir, monkeypatch):
    for module in ("raykeep.util.retries", "tenacity.nap"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=lambda _: None))
    with LocalJob(run_dir, Adder) as job:
        job.begin()
        job.call("add")
        job.commit(0)
        job.actors.save(job.actors.names)
        job.call("add")
        yield job


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(("owner", "name"), [(os, "preadv"), (Path, "open"), (os, "listdir")])
def test_a_recovery_goes_through_errors_that_pass(job, monkeypatch, number, owner, name):
    failing(monkeypatch, owner, name, number, itertools.cycle([True, False, False]).__next__)
    job.kill()
    assert job.recoveries == [("identical", "restored step 1 and replayed 1 call; no step lost")]
    assert job.call("add") == 3


def test_an_error_that_stays_sets_no_checkpoint_aside(job, run_dir, monkeypatch):
    before = sorted(run_dir.glob("actors/*/checkpoints/*"))
    with monkeypatch.context() as broken:
        failing(broken, os, "preadv", errno.EIO, lambda: True)
        with pytest.raises(OSError, match="Input/output error"):
            job.kill()
    assert (job.kill(), job.call("add")) == ("identical", 3)
    assert sorted(run_dir.glob("actors/*/checkpoints/*")) == before


def test_a_save_does_not_link_a_damaged_shard(tmp_path):
    sources = {"frozen": TensorSource(torch.ones(1 << 20))}
    write_checkpoint(tmp_path / "old", sources, {}, 1 << 22)
    (shard,) = (tmp_path / "old").glob("*.safetensors")
    for name, links in [("sound", 2), ("healed", 2)]:
        write_checkpoint(tmp_path / name, sources, {}, 1 << 22, WriteOptions([tmp_path / "old"]))
        Checkpoint(tmp_path / name).verify(1 << 22)
        assert shard.stat().st_nlink == links
        with shard.open("r+b") as file:
            file.seek(1 << 21)
            file.write(b"damage")
