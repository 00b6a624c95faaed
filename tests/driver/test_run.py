import os
import shutil
import stat

import numpy
import pytest
import ray

import raykeep
from raykeep.driver.cluster.resources import shortfall
from tests.support.actors import Tally
from tests.support.runs import Job, metrics, run_python, status

SCRIPT = """
import dataclasses, enum, random, sys
import numpy, ray, raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults
from raykeep.driver.steps import commit

run_dir, faults = sys.argv[1], Faults(sys.argv[2])
write_mark = commit.write_mark
def killable_mark(folder, lease, mark, state):
    faults.trip(f"before-mark-{mark.step}")
    write_mark(folder, lease, mark, state)
commit.write_mark = killable_mark

class Mode(enum.Enum):
    UP = 1
    DOWN = 2

class Moody(Tally):
    mode = Mode.UP
    def swing(self, mode):
        self.mode = mode
    def add_by_mode(self):
        return self.add(self.mode is Mode.DOWN)

@dataclasses.dataclass
class Loader:
    at: int = 0
    mode: Mode = Mode.UP
    def state_dict(self):
        return vars(self)
    def load_state_dict(self, state):
        vars(self).update(state)

random.seed(0)
numpy.random.seed(0)
with raykeep.start(run_dir) as run:
    tally = Moody.remote(faults)
    loader = run.keep("loader", Loader())
    print(ray.get(tally.add.remote("before the loop")))
    for step in run.steps(8):
        loader.at += 1
        tally.add.remote((loader.at, loader.mode is Mode.DOWN, random.random()))
        run.log(chain=ray.get(tally.add_by_mode.remote()), draw=numpy.random.random())
        loader.mode = Mode.DOWN
        tally.swing.remote(Mode.DOWN)
        tally.sample.remote()
        tally.add.remote("never awaited")
        if step in (1, 3):
            run.checkpoint()
        faults.trip(f"driver-{step}")
    print(ray.get(tally.digest.remote()))
"""


def test_a_script_killed_again_and_again_ends_as_an_undisturbed_one(cluster, tmp_path, faults):
    def launch(name, code=0):
        arguments = "-c", SCRIPT, tmp_path / name, faults.folder
        return run_python(tmp_path, *arguments, code=code, env={"RAY_ADDRESS": cluster})

    expected = launch("calm").stdout
    for point, finished in [("driver-0", 0), ("driver-3", 3), ("before-mark-6", 5)]:
        faults.arm(point)
        launch("killed", code=-9)
        now = status(tmp_path / "killed")
        assert (now["state"], now["step"]) == ("dead", finished)
    # The actor dies too: before the loop, and while it is put back to the mark.
    faults.arm("in-add-before the loop")
    faults.arm("after-read-table")
    moved = shutil.move(tmp_path / "killed", tmp_path / "moved")
    assert launch("moved").stdout == expected
    assert faults.armed() == []
    assert metrics(moved) == metrics(tmp_path / "calm")
    assert [row["step"] for row in metrics(moved)] == list(range(8))

    again = launch("moved")
    assert "already finished 8 steps" in again.stderr
    assert again.stdout == expected
    assert status(moved)["state"] == "finished"


def test_a_second_process_on_a_live_folder_is_refused(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir):
        script = "import raykeep, sys; raykeep.start(sys.argv[1]).__enter__()"
        with Job(tmp_path, "-c", script, run_dir) as second:
            assert f"in use by process {os.getpid()}" in second.finish(1).stderr
        with pytest.raises(raykeep.RaykeepError, match="already running"):
            raykeep.start(run_dir).__enter__()
        assert (status(run_dir)["state"], status(run_dir)["driver_pid"]) == ("running", os.getpid())
    assert stat.S_IMODE(run_dir.stat().st_mode) == 0o700


def test_rows_summary_and_a_loop_left_early(cluster, run_dir):
    with raykeep.start(run_dir) as run:
        run.log(before=numpy.float32(0.5))
        for step in run.steps(5):
            if step == 1:
                run.log(a=numpy.arange(2), step=step)
                run.log(b=float("nan"))
                with pytest.raises(raykeep.RaykeepError, match="thing cannot be logged"):
                    run.log(thing=object())
            if step == 2:
                break
        run.log(after=1)
        with pytest.raises(raykeep.RaykeepError, match="one loop"):
            run.steps(9)
    assert metrics(run_dir) == [{"step": 0}, {"step": 1, "a": [0, 1], "b": None}]
    now = status(run_dir)
    assert (now["state"], now["step"], now["summary"]) == (
        "stopped",
        2,
        {"before": 0.5, "after": 1},
    )


def test_a_setting_that_is_newer_than_the_run_is_taken_to_have_had_its_default(cluster, run_dir):
    def job(steps, defaults=None, **config):
        with raykeep.start(
            run_dir, config={"loss": config}, defaults={"loss": defaults or {}}
        ) as run:
            return list(run.steps(steps))

    assert job(1, clip=0.2) == [0]
    with pytest.raises(raykeep.RaykeepError, match=r"loss\.beta was 'not set' and is now 0"):
        job(2, clip=0.2, beta=0)
    with pytest.raises(raykeep.RaykeepError, match=r"loss\.beta was 0 and is now 1"):
        job(2, {"beta": 0}, clip=0.2, beta=1)
    assert job(2, {"beta": 0, "clip": 9}, clip=0.2, beta=0) == [1]
    with pytest.raises(raykeep.RaykeepError, match=r"loss\.beta was 0 and is now 1"):
        job(3, {"beta": 1}, clip=0.2, beta=1)  # a default that has changed since


def test_a_resume_that_would_lose_or_change_something_is_refused(cluster, run_dir, faults):
    def job(steps, name="tally", **config):
        with raykeep.start(run_dir, config={"optimizer": config}) as run:
            tally = Tally.options(name=name).remote(faults)
            return [ray.get(tally.add.remote(step))[0] for step in run.steps(steps)]

    assert job(0, rate=9) == []  # nothing finished, so nothing to hold the next launch to
    assert job(2, rate=1) == [1, 2]
    with pytest.raises(raykeep.RaykeepError, match=r"optimizer\.rate was 1 and is now 2"):
        job(3, rate=2)
    assert status(run_dir)["state"] == "finished"
    with pytest.raises(raykeep.RaykeepError, match="state of the actor 'tally'"):
        job(3, name="renamed", rate=1)
    (run_dir / "mark").rename(run_dir / "aside")
    with pytest.raises(raykeep.RaykeepError, match="mark is missing"):
        job(3, rate=1)
    (run_dir / "aside").rename(run_dir / "mark")
    assert job(3, rate=1) == [3]


def test_an_actor_made_inside_the_loop_is_restored_when_it_is_made_again(cluster, run_dir, faults):
    def job(steps):
        with raykeep.start(run_dir) as run:
            late, counts = None, []
            for step in run.steps(steps):
                late = late or Tally.options(name="late").remote(faults)
                counts.append(ray.get(late.add.remote(step))[0])
            return counts

    assert job(2) + job(4) == [1, 2, 3, 4]


def test_actors_that_ask_for_too_much_are_refused(cluster, run_dir, faults):
    cpus = ray.cluster_resources()["CPU"]
    with raykeep.start(run_dir):
        with pytest.raises(raykeep.RaykeepError, match="big asks for 1 TPU, but the cluster has 0"):
            Tally.options(name="big", resources={"TPU": 1}).remote(faults)
        Tally.options(name="all", num_cpus=cpus).remote(faults)
        with pytest.raises(raykeep.RaykeepError, match=rf"CPU \(all {cpus:g}, more 1\)"):
            Tally.options(name="more", num_cpus=1).remote(faults)
        assert ray.get(Tally.remote(faults).add.remote(0))[0] == 1


def test_an_actor_must_fit_one_node():
    nodes = [{"CPU": 8}, {"CPU": 2, "GPU": 1}]
    assert shortfall("a", {"a": {"CPU": 2, "GPU": 1}}, nodes) is None
    assert "the largest node has 8" in shortfall("a", {"a": {"CPU": 9}}, nodes)
    assert "no one node" in shortfall("a", {"a": {"CPU": 4, "GPU": 1}}, nodes)


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_that_holds_something_else_is_not_touched(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(raykeep.RaykeepError, match=f"not a raykeep run folder, and holds {name}"):
        raykeep.start(tmp_path).__enter__()
    assert os.listdir(tmp_path) == [name]
    with pytest.raises(raykeep.RaykeepError, match="is a file"):
        raykeep.start(tmp_path / name).__enter__()
    with pytest.raises(raykeep.RaykeepError, match="cannot write the run folder"):
        raykeep.start(tmp_path / name / "below").__enter__()
