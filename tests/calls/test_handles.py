"""Handles act like Ray's, and any process of the job can create, find and kill kept actors."""

import os

import pytest
import ray
from ray.exceptions import RayActorError

import raykeep
from tests.support.runs import incidents, kill_actor, status


class Counter(raykeep.KeptActor):
    def __init__(self, count=0):
        self.count = count

    def add(self):
        self.count += 1
        return self.count


def test_rays_own_members_work_and_ray_call_is_replayed(cluster, run_dir):
    with raykeep.start(run_dir):
        counter = Counter.options(name="counter").remote()
        assert ray.get(counter.__ray_ready__.remote()) is True
        ray.get(counter.__ray_call__.remote(lambda self, to: setattr(self, "count", to), 5))
        own_id = counter.__ray_call__.remote(lambda _: ray.get_runtime_context().get_actor_id())
        assert counter._actor_id.hex() == ray.get(own_id)
        kill_actor(run_dir, "counter")
        ray.kill(counter, no_restart=False)
        assert ray.get(counter.add.remote()) == 6


@ray.remote(num_cpus=0)
class Launcher:
    def make(self, name):
        return Counter.options(name=name).remote(10)

    def add_to(self, name):
        return ray.get(raykeep.get_actor(name).add.remote())

    def kill(self, handle):
        ray.kill(handle)


def test_a_plain_actor_creates_finds_and_kills_them(cluster, run_dir):
    launcher = Launcher.remote()
    with pytest.raises(raykeep.RaykeepError, match=r"inside `with raykeep\.start"):
        ray.get(launcher.make.remote("early"))
    with raykeep.start(run_dir) as run:
        made, ranks = ray.get(launcher.make.remote("made")), Counter.options(name="g").group(2)
        assert (ray.get_actor("made"), ray.get_actor("g/1")) == (made, ranks[1])
        with pytest.raises(ValueError, match="nobody"):
            ray.get_actor("nobody")
        with pytest.raises(raykeep.RaykeepError, match="already has an actor named 'made'"):
            ray.get(launcher.make.remote("made"))
        for step in run.steps(2, progress=False):
            kill_actor(run_dir, "watchdog" if step else "made")
            assert ray.get(launcher.add_to.remote("made")) == 11 + step
        ray.get(launcher.kill.remote(ranks[1]))
        ray.kill(launcher)
        assert ray.get(made.add.remote()) == 13  # it outlives its creator
        with pytest.raises(RayActorError):
            ray.get(ranks[0].add.remote())
    assert incidents(run_dir, "actor") == ["made", "watchdog"]


class Parent(raykeep.KeptActor):
    def __init__(self):
        self.children = [Counter.remote(), Counter.remote(100)]

    def add(self):
        by_name = ray.get_actor("parent.Counter")
        return ray.get([by_name.add.remote(), self.children[1].add.remote()])

    def too_late(self):
        Counter.remote()


@pytest.mark.long
def test_a_kept_actors_children_are_made_once_and_resume_with_it(cluster, run_dir):
    def launch(steps):
        with raykeep.start(run_dir) as run:
            parent = Parent.options(name="parent").remote()
            for step in run.steps(steps, progress=False):
                if step == 1:
                    kill_actor(run_dir, "parent")
                counts = ray.get(parent.add.remote())
            with pytest.raises(raykeep.RaykeepError, match="in __init__ or a setup call"):
                ray.get(parent.too_late.remote())
            return counts

    assert [launch(3), launch(5)] == [[3, 103], [5, 105]]
    names = {each["name"] for each in status(run_dir)["actors"]}
    assert names == {"parent", "parent.Counter", "parent.Counter-2", "watchdog"}


@pytest.mark.parametrize("name", [pytest.param("worker", marks=pytest.mark.long), None])
def test_a_killed_actor_stays_dead_and_its_successor_resumes(cluster, run_dir, name):
    def launch(steps, fail_at=None):
        counts = []
        with raykeep.start(run_dir) as run:
            ray.kill(Counter.options(name=name).remote(-1))
            worker, ended = Counter.options(name=name).remote(), Counter.options(name="e").remote()
            for step in run.steps(steps, progress=False):
                if step == 1:
                    ray.kill(ended)
                if step in (2, 4):
                    ray.kill(worker)
                    worker = Counter.options(name=name).remote()
                    worker.__ray_call__.remote(setattr, "count", 100 * step)
                counts.append(ray.get(worker.add.remote()))
                if step == fail_at:
                    return counts[:-1]
                run.checkpoint()
            with pytest.raises(RayActorError):
                ray.get(ended.add.remote())
        return counts

    assert launch(4) + launch(9, fail_at=4) + launch(7) == [1, 2, 201, 202, 401, 402, 403]
    assert incidents(run_dir, "actor") == []
    assert launch(8) + launch(9) == [404, 405]
    assert len(os.listdir(run_dir / "actors")) == 1


@ray.remote(num_cpus=0)
class TaskRunner:
    def run(self, run_dir, steps):
        with raykeep.start(run_dir) as run:
            counter = Counter.remote()
            return [ray.get(counter.add.remote()) for _ in run.steps(steps, progress=False)]


def test_the_driver_may_be_an_actor(cluster, run_dir):
    def launch(steps):
        runner = TaskRunner.remote()  # on Ray 2.43, a method does not keep its handle alive
        return ray.get(runner.run.remote(run_dir, steps))

    assert [launch(2), launch(3)] == [[1, 2], [3]]
