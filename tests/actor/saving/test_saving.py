"""An actor's saves: in the background, sparing what is frozen, and failing harmlessly."""

import json
import os
import sys
import threading

import pytest
import ray
import torch

import raykeep
from tests.support.actors import Tally
from tests.support.faults import hold_saves, on_small_disk, wait_for
from tests.support.runs import BARE_RAY, actor_status, incidents, kill_actor, run_python

pytestmark = pytest.mark.usefixtures("no_copies")


class SlowDisk(Tally):
    @raykeep.readonly
    def hold_saves(self, folder):
        hold_saves(folder)


def test_reads_go_on_during_a_save_and_a_change_waits(cluster, run_dir, faults, tmp_path):
    with raykeep.start(run_dir, journal_limit="100KB"):
        tally = SlowDisk.options(name="tally").remote(faults)
        tally.hold_saves.remote(tmp_path)
        ray.get(tally.add.remote("x" * 100_000))
        wait_for((tmp_path / "saving").exists, "the save")
        assert ray.get(tally.sample.remote())[0] == 1
        change = tally.add.remote(1)
        assert ray.wait([change], timeout=0.5)[0] == []
        (tmp_path / "go").touch()
        assert ray.get(change)[0] == 2
        before = ray.get(tally.digest.remote())
        kill_actor(run_dir, "tally")
        assert ray.get(tally.digest.remote()) == before
    assert "replayed 1 call;" in incidents(run_dir, "done")[0]


class Adapted(raykeep.KeptActor):
    def __init__(self):
        torch.manual_seed(0)
        self.base = torch.nn.Linear(1000, 300).requires_grad_(False)
        self.adapter = torch.nn.Linear(1000, 1000)

    def train(self):
        self.adapter.weight.data += 1
        return self.adapter.weight.sum().item() + self.base.weight.sum().item()


def test_frozen_weights_are_written_once_and_damage_to_them_is_survived(cluster, run_dir):
    with raykeep.start(run_dir) as run:
        actor = Adapted.options(name="a").remote()
        assert run.checkpoint()
        frozen = min(run_dir.glob("actors/a/checkpoints/*/*.safetensors"), key=os.path.getsize)
        with frozen.open("r+b") as file:
            for _ in range(3):
                total = ray.get(actor.train.remote())
                assert run.checkpoint()
            assert not frozen.exists()
            assert os.fstat(file.fileno()).st_nlink == 2  # the two that are kept
            file.seek(100_000)
            file.write(b"damage")
        kill_actor(run_dir, "a")
        assert ray.get(actor.train.remote()) == pytest.approx(total + 1e6)
    assert "passed over" not in incidents(run_dir, "done")[0]
    assert actor_status(run_dir, "a")["checkpoint"]["seconds"] > 0


FULL_DISK = """
import json, pathlib, sys, time
import ray, raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults
from tests.support.runs import actor_status, kill_actor

disk, report = pathlib.Path(sys.argv[1]), {}
with raykeep.start(disk / "run") as run:
    tally = Tally.options(name="tally").remote(Faults(sys.argv[2]))
    last_save = lambda: actor_status(disk / "run", "tally")["checkpoint"]
    for step in run.steps(10_000):
        assert ray.get(tally.add.remote(step))[0] == step + 1
        if step == 1:
            (disk / "filler").write_bytes(bytes(25 << 20))
            report["saved"] = run.checkpoint()
        if step == 5:
            kill_actor(disk / "run", "tally")
        if step == 8:
            report["saved again"], report["during"] = run.checkpoint(), last_save()
            (disk / "filler").unlink()
        if step > 8:
            if last_save()["error"] is None:
                report["after"] = last_save()
                break
            time.sleep(0.2)
print(json.dumps(report))
"""


@pytest.mark.slow
def test_a_save_that_finds_the_disk_full_is_reported_and_retried(tmp_path, faults):
    (disk := tmp_path / "disk").mkdir()
    program, *prefix = on_small_disk(disk, "32m")
    job = run_python(
        tmp_path,
        *prefix,
        sys.executable,
        "-c",
        FULL_DISK,
        disk,
        faults.folder,
        python=program,
        env=BARE_RAY,
    )
    report = json.loads(job.stdout)
    assert (report["saved"], report["saved again"], report["during"]["step"]) == (False, False, 0)
    assert "No space left on device" in report["during"]["error"]
    assert "a save failed, and will be tried again" in job.stderr
    assert report["after"]["step"] >= 8


REALLY_FULL = """
import os, sys
import ray, raykeep
from tests.support.runs import cli, status

class Sink(raykeep.KeptActor):
    def take(self, batch): ...

    @raykeep.readonly
    def pid(self):
        return os.getpid()

for n, who in enumerate(["actor", "driver", "restart"]):
    try:
        with raykeep.start(run_dir := f"{sys.argv[1]}/{n}") as run:
            sink = Sink.remote()
            for step in run.steps(3):
                pid = ray.get(sink.pid.remote())
                if step == 1:
                    os.system(f"cat /dev/zero > {sys.argv[1]}/filler 2> /dev/null")
                if step == 1 and who == "restart":
                    os.kill(pid, 9)
                if who != "driver":
                    ray.get(sink.take.remote(bytes([step]) * (1 << 20)))  # a repeat needs no space
    except raykeep.RaykeepError as error:
        told = cli("status", run_dir).stdout.splitlines()[1]
        assert "could not write to its disk (disk_full)" in told, told
        assert isinstance(error, raykeep.ActorLost) == (who != "driver"), error
        print(who, status(run_dir)["state"], status(run_dir)["cause"])
    os.remove(f"{sys.argv[1]}/filler")
"""


@pytest.mark.long
def test_a_disk_with_no_byte_left_is_named_by_whoever_meets_it(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    program, *prefix = on_small_disk(disk, "48m")
    script = "-c", REALLY_FULL, disk
    job = run_python(tmp_path, *prefix, sys.executable, *script, python=program, env=BARE_RAY)
    said = [line for line in job.stdout.splitlines() if "pid=" not in line]
    assert said == [f"{who} failed disk_full" for who in ("actor", "driver", "restart")]


class Swapping(raykeep.KeptActor):
    def __init__(self):
        self.weights = torch.ones(1 << 20)

    def train(self, batch):
        self.weights += 1

    @raykeep.readonly
    def evaluate(self, folder):
        self.weights[1000] = -1  # which no sample sees
        (folder / "go").touch()
        wait_for((folder / "written").exists, "the save")
        self.weights[1000] = self.weights[0]

    @raykeep.readonly
    def hold_a_save(self, folder, in_a_thread):
        from raykeep.checkpoint import commit

        write = commit.write_shards

        def held(*args, **kwargs):
            commit.write_shards = write
            (folder / "saving").touch()
            wait_for((folder / "go").exists, "the swap")
            written = write(*args, **kwargs)
            (folder / "written").touch()
            return written

        def swap():
            wait_for((folder / "saving").exists, "the save")
            self.evaluate(folder)

        commit.write_shards = held
        if in_a_thread:
            threading.Thread(target=swap).start()

    @raykeep.readonly
    def total(self):
        return self.weights.sum().item()


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_weights_that_are_swapped_in_during_a_save_are_not_saved(
    cluster, run_dir, tmp_path, in_a_thread
):
    with raykeep.start(run_dir, journal_limit="100KB"):
        actor = Swapping.options(name="a").remote()
        actor.hold_a_save.remote(tmp_path, in_a_thread)
        actor.train.remote(bytes(100_000))
        if not in_a_thread:
            actor.evaluate.remote(tmp_path)
        error = wait_for(
            lambda: (actor_status(run_dir, "a").get("checkpoint") or {}).get("error"), "it"
        )
        assert "a read-only call or a thread changed weights" in error
        kill_actor(run_dir, "a")
        assert ray.get(actor.total.remote()) == 2 << 20
