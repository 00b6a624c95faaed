"""A mirror's rules, on another folder. Most need no Ray."""

import itertools
import shutil
import sys
import threading

import pytest
import torch

import raykeep
from raykeep import RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.driver.hooks.mirroring import Mirroring
from raykeep.driver.steps import commit
from raykeep.history.settings import Settings
from raykeep.mirror.address import Address
from raykeep.mirror.screen import HoldsSecret
from raykeep.mirror.store import Store
from raykeep.mirror.upload import Foreign, Job, Uploader
from raykeep.redaction import known
from raykeep.store.folder import RunFolder
from tests.support.local_job import LocalJob
from tests.support.runs import metrics, status
from tests.support.steered import train

BUDGET = 1 << 20


class Adder(raykeep.KeptActor):
    def __init__(self):
        self.frozen = torch.arange(1 << 19, dtype=torch.float32).requires_grad_(False)
        self.total = torch.zeros(1 << 17)

    def add(self, amount):
        self.total += amount
        return self.total[0].item()


@pytest.fixture
def mirror(tmp_path, run_dir, monkeypatch):
    monkeypatch.setattr(commit.StepCommitter, "_snapshot_is_due", lambda *_: True)
    return Address.of(tmp_path / "mirror", run_dir)


def steps(path, mirror, until, amount=1.0, syncs=True):
    """Goes on to that step with an upload after each, and returns the total."""
    with LocalJob(path, Adder) as job:
        first = job.begin()
        uploader = Uploader(Job(job.folder, 1, job.claim.lease, mirror, BUDGET, driver=0))
        for step in range(first, until):
            job.commit(step, total=job.call("add", amount))
            job.committer.end_on_a_snapshot()
            if syncs:
                uploader.sync()
        if syncs:
            uploader.sync()
        return job.call("add", 0.0)


def restored(path, mirror, settings=None, adopt=True):
    shutil.rmtree(path, ignore_errors=True)
    Mirroring(RunFolder(path), mirror, BUDGET).restore_if_new(settings, adopt=adopt)
    return status(path)["step"]


def stored(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "mirror").rglob("*") if path.is_file()}


def test_it_is_bounded_and_an_empty_folder_goes_on_from_its_newest(mirror, run_dir, tmp_path):
    steps(run_dir, mirror, 6)
    rows, size = metrics(run_dir), sum(map(len, stored(tmp_path).values()))
    assert [path.name[-1] for path in sorted(tmp_path.glob("mirror/snapshots/*"))] == ["5", "6"]
    assert size < 4 << 20  # so the frozen 2 MiB are there once
    assert (restored(run_dir, mirror), metrics(run_dir)) == (6, rows)
    assert steps(run_dir, mirror, 8) == 8
    assert restored(run_dir, mirror) == 8


def test_an_upload_that_is_cut_off_anywhere_is_no_snapshot(mirror, run_dir, tmp_path, monkeypatch):
    steps(run_dir, mirror, 2)
    steps(run_dir, mirror, 3, syncs=False)
    put, found = Store.put, []
    for cut in itertools.count():
        count = itertools.count()

        def torn(store, name, data, count=count, cut=cut):
            if next(count) < cut:
                return put(store, name, data)
            if name.startswith("pieces"):  # which a store may well keep
                put(store, name, data[: len(data) // 2])
            raise OSError("cut off")

        with monkeypatch.context() as patch:
            patch.setattr(Store, "put", torn)
            try:
                steps(run_dir, mirror, 3)
                break
            except OSError:
                found.append(restored(tmp_path / "new", mirror))
    assert (set(found), len(found) > 2) == ({2}, True)
    assert restored(tmp_path / "new", mirror) == 3
    assert steps(tmp_path / "new", mirror, 4) == 4


def test_a_damaged_snapshot_is_passed_over_and_with_none_left_it_says_so(mirror, run_dir, tmp_path):
    steps(run_dir, mirror, 2)
    before = stored(tmp_path)
    steps(run_dir, mirror, 3)
    new = [path for path in stored(tmp_path) if path not in before and "pieces" in path.parts]
    piece = max(new, key=lambda path: path.stat().st_size)
    piece.write_bytes(piece.read_bytes()[:-1] + b"?")
    assert restored(run_dir, mirror) == 2
    assert steps(run_dir, mirror, 3) == 3
    assert restored(run_dir, mirror) == 3
    for index in tmp_path.glob("mirror/snapshots/*"):
        index.write_bytes(index.read_bytes()[:-9])
    with pytest.raises(RaykeepError, match=r"has no sound snapshot.*checksum does not match"):
        restored(run_dir, mirror)


def test_history_that_is_set_aside_is_not_restored(mirror, run_dir, tmp_path):
    steps(run_dir, mirror, 4)
    assert main(["rollback", str(run_dir), "--step", "3"]) == 0
    assert "from before the rollback" in status(run_dir)["mirror"]["error"]
    steps(run_dir, mirror, 3)
    assert restored(tmp_path / "new", mirror) == 3
    assert steps(run_dir, mirror, 4, amount=10.0) == 13
    assert (restored(run_dir, mirror), steps(run_dir, mirror, 4)) == (4, 13)


def test_nobody_elses_is_overwritten(mirror, run_dir, tmp_path):
    steps(run_dir, mirror, 2)
    shutil.copytree(run_dir, tmp_path / "copy")
    assert main(["fork", str(run_dir), str(tmp_path / "fork"), "--step", "2"]) == 0
    assert restored(tmp_path / "moved", mirror) == 2
    steps(tmp_path / "moved", mirror, 3)
    before = stored(tmp_path)
    for name in ("another", "copy", "fork", run_dir.name):
        with pytest.raises(Foreign, match="belongs to another run"):
            steps(tmp_path / name, mirror, 4)
    with pytest.raises(RaykeepError, match="holds a run with another config: rate was"):
        restored(tmp_path / "other", mirror, Settings.of({"rate": 1}, None, False))
    assert stored(tmp_path) == before
    with pytest.raises(Foreign, match="is no raykeep mirror"):
        steps(run_dir, Address.of(tmp_path / "fork", run_dir), 5)


@pytest.mark.parametrize("name", ["grpo/raykeep-mirror.json", "pieces/my-notes.txt"])
def test_a_new_run_refuses_a_folder_of_other_files(mirror, run_dir, tmp_path, name):
    (path := tmp_path / "mirror" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(RaykeepError, match="is no raykeep mirror"):
        restored(run_dir, mirror)
    with pytest.raises(Foreign, match="is no raykeep mirror"):
        steps(run_dir, mirror, 1)
    assert stored(tmp_path) == {path: b"mine"}


def test_a_folder_that_has_only_lost_its_mark_is_left_alone(mirror, run_dir):
    steps(run_dir, mirror, 2)
    steps(run_dir, mirror, 4, syncs=False)
    (run_dir / "mark").unlink()
    Mirroring(RunFolder(run_dir), mirror, BUDGET).restore_if_new(None)
    assert len(metrics(run_dir)) == 4


def test_a_script_goes_on_with_its_kept_snapshots(cluster, run_dir, tmp_path):
    options = {"mirror": tmp_path / "mirror", "snapshots": Snapshots(every=2)}
    train(run_dir, 5, **options)
    assert status(run_dir)["mirror"]["step"] == 5
    shutil.rmtree(run_dir)
    assert train(run_dir, 7, **options) == train(tmp_path / "calm", 7)
    now = status(run_dir)
    assert ([e["step"] for e in now["snapshots"] if e["periodic"]], now["launch"]) == ([2, 4, 6], 2)
    assert now["warnings"] == []


def test_a_store_that_cannot_be_written_stops_no_run_that_has_steps(
    cluster, run_dir, tmp_path, capsys
):
    (tmp_path / "file").touch()
    train(run_dir, 1)
    train(run_dir, 2, mirror=tmp_path / "file/mirror")
    now = status(run_dir)
    assert (now["state"], now["mirror"]["step"]) == ("finished", None)
    assert "cannot be written" in now["mirror"]["error"]
    assert "lacks the last 2 steps" in capsys.readouterr().err


def test_a_new_machine_waits_for_its_mirror_and_then_refuses(mirror, run_dir, tmp_path, timeouts):
    (mount := tmp_path / "mount").mkdir()
    steps(run_dir, mirror := Address.of(mount / "mirror", run_dir), 2)
    mount.rename(tmp_path / "unmounted")
    with pytest.raises(OSError, match="mount is not there"):  # nor is it written below the mount
        steps(run_dir, mirror, 3)
    timeouts(mirror=0.1)
    with pytest.raises(RaykeepError, match=r"cannot be read: the folder .*mount is not there"):
        restored(run_dir, mirror)
    assert not (run_dir / "run.json").exists()
    timeouts(mirror=60)
    threading.Timer(0.3, (tmp_path / "unmounted").rename, [mount]).start()
    assert restored(run_dir, mirror) == 2


@pytest.mark.parametrize("config", [None, {"rate": 1}])
def test_a_second_experiment_does_not_take_the_first_ones(cluster, tmp_path, monkeypatch, config):
    def launch(name, total, **options):
        options |= {"config": config, "mirror": tmp_path / "mirror"}
        with raykeep.start(tmp_path / name, **options) as run:
            return list(run.steps(total, progress=False))

    launch("first", 2)
    before = stored(tmp_path)
    with pytest.raises(RaykeepError, match=r"is that of the run in .*first\..*adopt_mirror=True"):
        launch("second", 3)
    shutil.rmtree(tmp_path / "first")
    monkeypatch.setattr(sys, "argv", ["another.py"])
    if config is None:
        with pytest.raises(RaykeepError, match="was written by another command"):
            launch("first", 3)
    assert stored(tmp_path) == before
    assert launch("second", 3, adopt_mirror=True) == [2]
    shutil.rmtree(tmp_path / "second")
    assert launch("second", 4) == [3]


def test_a_secret_that_is_not_stored_by_name_is_not_uploaded(mirror, run_dir, tmp_path):
    """As in what an earlier release wrote, or in a tensor."""
    steps(run_dir, mirror, 1, syncs=False)
    known.learn({"HF_TOKEN": '"total": 1'})
    steps(run_dir, mirror, 1)
    assert not any(b'"total": 1' in data for data in stored(tmp_path).values())
    known.learn({"API_KEY": "raykeep.stored_names"})
    with pytest.raises(HoldsSecret, match="holds the secret in API_KEY"):
        steps(run_dir, Address.of(tmp_path / "other", run_dir), 1)
    files = [path for path in (tmp_path / "other").rglob("*") if path.is_file()]
    assert not any(b"raykeep.stored_names" in path.read_bytes() for path in files)
