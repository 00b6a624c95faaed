"""A job that makes no progress, with real actors: what is restarted, named and left alone."""

import time

import pytest
import ray

import raykeep
from tests.support import stuck
from tests.support.runs import status
from tests.support.stuck import Agent, Reward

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
