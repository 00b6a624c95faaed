"""A job that makes no progress, with real actors: what is restarted, named and left alone."""

import json
import sys
import time

import pytest
import ray

import raykeep
from raykeep.rules.stalls import Pace
from tests.support import stuck
from tests.support.runs import BARE_RAY, incidents, metrics, run_python, status
from tests.support.stuck import Agent, Checker, Reward
from tests.support.timeouts import VARIABLE

SERVER = {"recovery": "restart", "num_cpus": 0}


def polled(ref, server):
    """Wait as verl's driver does: in a loop, with short calls to a server on the side."""
    while not ray.wait([ref], timeout=0)[0]:
        server.health.remote()
        time.sleep(0.1)
    return ray.get(ref)


def rewards_that_hang(run_dir, tmp_path, ways):
    with raykeep.start(run_dir) as run:
        agent = Agent.options(name="agent", **SERVER).remote()
        reward = Reward.options(name="reward", **SERVER).remote()
        ray.get(agent.prompt.remote(reward, 0))
        agent.paused.remote()
        for step in run.steps(len(ways) + 1):
            assert ray.get(agent.prompt.remote(reward, step)) == 2 * step
            if step:
                request = step, ways[step - 1], tmp_path / str(step)
                assert polled(agent.prompt.remote(reward, *request), reward) == 2 * step
    found = status(run_dir)["incidents"]
    assert [(each["actor"], each["cause"], each["outcome"]) for each in found] == [
        ("reward", "hang", "recovered")
    ] * len(ways)
    for how, incident in zip(ways, found, strict=True):
        assert f"stuck in {how} ({stuck.__file__}:" in incident["evidence"][0]
        assert how in incident["stacks"]


def test_a_stuck_reward_is_named_and_restarted_alone(cluster, run_dir, tmp_path, timeouts):
    timeouts(stuck=3, stalled=20)
    rewards_that_hang(run_dir, tmp_path, ["awaits"])


@pytest.mark.long
@pytest.mark.timeout(300)
def test_a_reward_is_restarted_however_it_is_stuck(cluster, run_dir, tmp_path, timeouts):
    timeouts(stuck=4, stalled=7)
    ways = ["sleeps", "reads_a_socket", "holds_the_gil", "spins", "blocks_the_loop"]
    rewards_that_hang(run_dir, tmp_path, ways)


@pytest.mark.long
def test_a_journalled_actor_that_spins_is_restarted(cluster, run_dir, tmp_path, timeouts):
    timeouts(stuck=3, stalled=5)
    with raykeep.start(run_dir) as run:
        checker = Checker.options(name="checker").remote()
        ray.get(checker.score.remote(0))
        for step in run.steps(3):
            how = "spins" if step == 2 else None
            assert ray.get(checker.score.remote(step, how, tmp_path / "once")) == 2 * step
    (incident,) = status(run_dir)["incidents"]
    assert incident["evidence"][0].startswith("checker.score is stuck in spins (")
    assert (incident["cause"], incident["check"]) == ("hang", "identical")


@pytest.mark.long
def test_a_request_that_the_steps_leave_behind_is_made_again(cluster, run_dir, tmp_path, timeouts):
    timeouts(stuck=3, stalled=5)
    with raykeep.start(run_dir) as run:
        reward = Reward.options(name="reward", **SERVER).remote()
        ray.get(reward.score.remote(0))
        late = [reward.score.remote(21, "awaits", tmp_path / "once")]
        run.transient("late")
        for step in run.steps(600):
            ray.get(reward.score.remote(step))
            if ray.wait(late, timeout=0.1)[0]:
                break
        assert ray.get(late, timeout=0) == [42]
    (incident,) = status(run_dir)["incidents"]
    assert incident["evidence"][0].startswith("reward.score is stuck in awaits (")
    assert "while the job went on around it" in incident["evidence"][1]


@pytest.mark.long
def test_a_slow_validation_or_save_is_no_hang(cluster, run_dir, tmp_path, timeouts, monkeypatch):
    timeouts(stuck=3, stalled=4)
    monkeypatch.setattr(Pace, "add_reading", lambda *_: None)  # or one would excuse the others

    def requests():
        for value in range(14):
            ray.get(reward.score.remote(value + 100))
            time.sleep(0.5)

    slow = [
        requests,
        lambda: ray.get(checker.save.remote(tmp_path / "saved", 7)),
        lambda: ray.get(ray.remote(stuck.computes).remote(7)),
    ]
    with raykeep.start(run_dir) as run:
        checker, reward = Checker.remote(), Reward.options(**SERVER).remote()
        ray.get([checker.score.remote(0), reward.score.remote(0)])
        for step in run.steps(5):
            if step == 3:
                for each in slow:
                    each()
    assert incidents(run_dir, "cause") == []


ALWAYS = """
import pathlib, sys
import ray, raykeep
from tests.support.stuck import Reward

folder = pathlib.Path(sys.argv[1])
with raykeep.start(folder / "run") as run:
    reward = Reward.options(name="reward", recovery="restart").remote()
    ray.get(reward.health.remote())
    for step in run.steps(4):
        how = "awaits" if step == 2 and not (folder / "mended").exists() else None
        run.log(score=ray.get(reward.score.remote(step, how)))
"""


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_request_that_always_hangs_stops_the_run_with_a_report(tmp_path, run_dir):
    env = BARE_RAY | {VARIABLE: json.dumps({"stuck": 2, "stalled": 10})}
    guard = "-m", "raykeep", "guard", "--restarts=9", "--dir", tmp_path / "guard", sys.executable
    run_python(tmp_path, *guard, "-c", ALWAYS, tmp_path, env=env, code=1)
    found = status(run_dir)
    assert [found[key] for key in ("state", "cause", "step", "launch")] == ["failed", "hang", 2, 2]
    assert "reward.score is stuck in awaits (" in found["error"]
    assert incidents(run_dir, "actor", "cause") == [("reward", "hang"), ("driver", "hang")]
    (tmp_path / "mended").touch()
    run_python(tmp_path, "-c", ALWAYS, tmp_path, env=env)
    assert [each["score"] for each in metrics(run_dir)] == [0, 2, 4, 6]
