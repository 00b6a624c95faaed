import os
import random
import time

import pytest
import ray
import torch

import raykeep
from raykeep.store.timings import read_saves
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.runs import incidents, kill_actor
from tests.support.servers import calls_of, server


@ray.remote(num_cpus=0)
def late(value):
    time.sleep(1)
    return value


def test_calls_overlap_as_in_ray_and_outlast_steps(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        engine = server(faults)
        got = engine.get.remote()
        engine.pause.remote()
        paused = engine.generate.remote("a")
        behind_it = engine.generate.remote(paused)  # its argument must not hold up `resume`
        cancelled = engine.generate.remote("c")
        for _ in run.steps(2, progress=False):
            assert ray.wait([got, paused], timeout=0.1)[0] == []
        ray.cancel(cancelled)
        engine.put.remote(1)
        engine.load.remote(late.remote(7))
        engine.resume.remote()  # after the weights, though their ref is late
        assert ray.get([got, paused, behind_it]) == [1, ("a", 7), (("a", 7), 7)]
        with pytest.raises(ray.exceptions.TaskCancelledError):
            ray.get(cancelled)
        with pytest.raises(KeyError, match="no such request"):
            ray.get(engine.fail.remote())
        engine.load.remote(ray.remote(lambda: 1 / 0).options(num_cpus=0).remote())
        assert ray.get(engine.generate.remote("d")) == ("d", 7)
    assert list((run_dir / "actors").iterdir()) == []


def test_a_new_process_has_its_weights_and_repeats_only_what_was_in_flight(
    cluster, run_dir, faults
):
    faults.arm("generate-fatal")
    faults.arm("load-3")
    with raykeep.start(run_dir) as run:
        engine = server(faults)
        engine.launch.remote("x")
        for _ in run.steps(1, progress=False):
            for weights in (1, 2):
                engine.load.remote(weights)
                engine.load_adapter.remote(f"adapter{weights}", weights)
                assert ray.get(engine.generate.remote("done")) == ("done", weights)
            ray.get(engine.pause.remote())
            waiting = engine.generate.remote("waiting")
            wait_for(lambda: "waiting" in calls_of(faults, "generate-"), "the request")
            fatal = engine.generate.remote("fatal")
            wait_for(lambda: incidents(run_dir, "outcome") == ["recovered"], "the restart")
            assert ray.wait([waiting, fatal], timeout=0.3)[0] == []  # it is paused again
            engine.resume.remote()
            assert ray.get([waiting, fatal]) == [("waiting", 2), ("fatal", 2)]
            engine.load.remote(3)
            engine.load.remote(4)
            assert ray.get(engine.generate.remote("last")) == ("last", 4)
            adapters = ray.get(engine.__ray_call__.remote(lambda self: (self.name, self.adapters)))
            assert adapters == ("x", {"adapter1": 1, "adapter2": 2})
    assert sorted(calls_of(faults, "generate-")).count("done") == 2
    assert calls_of(faults, "load-") == ["1", "2", "2", "3", "2", "3", "4"]
    assert (
        incidents(run_dir, "actor", "cause", "outcome", "check")
        == [("engine", "killed", "recovered", None)] * 2
    )


def test_a_stream_goes_on_after_a_death(cluster, run_dir, faults):
    draw = random.Random(0)
    with raykeep.start(run_dir):
        engine = server(faults)
        faults.arm("token-3")
        assert [*map(ray.get, engine.tokens.remote(5))] == [draw.random() for _ in range(5)]
        assert len([*engine.tokens.options(num_returns="streaming").remote(5, None)]) == 5
        with pytest.raises(TypeError, match="'str' object"):
            [*map(ray.get, engine.tokens.remote("five"))]


class Blocking(raykeep.KeptActor):
    def wait_for(self, path):
        return wait_for(path.exists, "the other call")

    def touch(self, path):
        path.touch()

    def count(self, up_to):
        yield from range(up_to)


def test_a_server_with_no_async_method_runs_on_threads(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir):
        threads = Blocking.options(recovery="restart", max_concurrency=2).remote()
        waiting = threads.wait_for.remote(tmp_path / "go")
        threads.touch.remote(tmp_path / "go")
        assert ray.get(waiting)
        assert [*map(ray.get, threads.count.remote(3))] == [0, 1, 2]


class Publisher(raykeep.KeptActor):
    def __init__(self, engine):
        self.engine, self.weights, self.seen = engine, torch.zeros(()), []
        ray.get(engine.load.remote("initial"))

    def update(self):
        self.weights += 1
        return raykeep.publish({"weights": self.weights}, keep=1)

    def ask(self, prompt):
        self.seen.append(ray.get(self.engine.generate.remote(prompt)))
        return self.seen


def test_a_resume_gives_a_server_its_weights_and_no_replay_calls_it(cluster, run_dir, faults):
    def launch(steps):
        with raykeep.start(run_dir) as run:
            policy = Publisher.options(name="policy").remote(engine := server(faults))
            for step in run.steps(steps, progress=False):
                ray.get(policy.ask.remote(f"{step}a"))
                if step == 1:
                    kill_actor(run_dir, "policy")
                seen = ray.get(policy.ask.remote(f"{step}b"))
                version = policy.update.remote()
                if step % 3 == 0:
                    ray.get(engine.load_version.remote(version))
            os.kill(ray.get(engine.pid.remote()), 9)
            return [weights for _, weights in seen[1::2]], ray.get(engine.generate.remote("end"))

    assert launch(3) == (["initial", 1, 1], ("end", 1))
    assert launch(5) == (["initial", 1, 1, 1, 4], ("end", 4))
    prompts = [each for each in calls_of(faults, "generate-") if each != "end"]
    assert prompts == [f"{step}{part}" for step in range(5) for part in "ab"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Blocking.options(recovery="again").remote(), '"replay" or "restart"'),
        (lambda: Blocking.options(recovery="restart").group(2), "cannot be a group"),
        (lambda: Blocking.remote().count, 'recovery="restart" can stream'),
    ],
)
def test_what_cannot_work_is_refused(cluster, run_dir, make, message):
    with raykeep.start(run_dir), pytest.raises(raykeep.RaykeepError, match=message):
        make()


def test_a_server_does_not_make_each_step_a_snapshot(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        server(faults)
        tally = Tally.remote(faults)
        for step in run.steps(10, progress=False):
            tally.add.remote(step)
    assert len(read_saves(run_dir / "actors/Tally/saves.json").recent) <= 4
