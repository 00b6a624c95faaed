"""What a rank does after it has caught a failed collective is never a result."""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import ray
import torch
import torch.distributed as dist

import raykeep
from tests.support.actors import Tally
from tests.support.catching import WAYS
from tests.support.faults import wait_for
from tests.support.runs import incidents, kill_actor

# Each way in two forked processes, with no Ray. Rank 1 dies before the second time.
WITHOUT_RAY = """
import json, os, signal, sys, time
import torch, torch.distributed as dist, torch.distributed.tensor, torch._dynamo
from raykeep.distributed.broken_links import watch_collectives
from tests.support.catching import WAYS

def play(name, rank):
    signal.alarm(100)
    store = dist.FileStore(f"{sys.argv[1]}/{name}", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    talk = WAYS[name]()
    assert talk() == 2
    store.set(str(rank), "done"), store.get(str(1 - rank))
    if rank:
        os.kill(os.getpid(), 9)
    try:
        talk()
    except Exception:
        pass

watch_collectives(lambda error: os._exit(7), lambda: os._exit(7))
exits = {}
for name in sys.argv[2:]:
    pids = [os.fork() or (play(name, rank), os._exit(0)) for rank in (0, 1)]
    exits[name] = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
print(json.dumps(exits))
"""


@pytest.mark.slow
def test_no_way_of_talking_lets_code_go_on_after_a_peers_death(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", WITHOUT_RAY, tmp_path, *WAYS]
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2])
    assert json.loads(output) == {name: [7, -9] for name in WAYS}


class Careless(raykeep.KeptActor):
    """It skips whatever fails, and tells `witness` so."""

    transient = ("faults",)

    def __init__(self, faults, witness):
        self.faults, self.witness, self.totals = faults.of(dist.get_rank()), witness, []

    def _total(self, point, timeout=timedelta(0)):
        if (stay_away := self.faults.folder / f"away-{point}").exists():
            stay_away.unlink()
            while True:
                time.sleep(0.01)
        self.faults.trip(point)
        try:
            dist.all_reduce(total := torch.ones(()), async_op=True).wait(timeout)
        except Exception:
            ray.get(self.witness.add.remote(1))
            if point == "raise":
                raise ValueError("a bad batch") from None
            return None
        return total.item()

    def add(self, *arguments):
        self.totals.append(self._total(*arguments))
        return self.totals

    @raykeep.setup
    def build(self):
        self.built = self._total("build")

    @raykeep.readonly
    def look(self):
        return self._total("look"), self.built, self.totals

    def divide(self):
        """It catches an error of torch's that breaks no link."""
        try:
            dist.all_reduce(torch.ones(()), dist.ReduceOp.BAND)
        except RuntimeError:
            return "refused"


def test_a_call_that_catches_a_peers_death_is_made_again(cluster, run_dir, faults):
    for rank, point in [(1, "build"), (0, "raise"), (1, "look")]:
        faults.of(rank).arm(point)
    (away := faults.of(1).folder / "away-outside").touch()
    with raykeep.start(run_dir) as run:
        witness = Tally.remote(faults)
        group = Careless.options(name="group").group(2, faults, witness)
        group.build.remote()
        for _ in run.steps(1):
            assert ray.get(group.divide.remote()) == ["refused"] * 2
            assert ray.get(group.add.remote("raise")) == [[2]] * 2
            waiting = group.add.remote("outside")
            wait_for(lambda: not away.exists(), "the call")
            kill_actor(run_dir, "group/1")
            assert ray.get(waiting) == [[2, 2]] * 2
            assert ray.get(group.look.remote()) == [(2, 2, [2, 2])] * 2
        assert ray.get(witness.digest.remote())[0] == 0
    assert incidents(run_dir, "actor", "cause", "outcome") == [
        (f"group/{rank}", "killed", "recovered") for rank in (1, 0, 1, 1)
    ]


@pytest.mark.long
@pytest.mark.parametrize("of_the_wait", [False, True])
def test_a_call_that_catches_a_timeout_is_made_again(cluster, run_dir, faults, of_the_wait):
    (faults.of(1).folder / "away-late").touch()
    with raykeep.start(run_dir):
        options = {} if of_the_wait else {"collective_timeout": 5}
        group = Careless.options(**options).group(2, faults, Tally.remote(faults))
        assert ray.get(group.add.remote("late", timedelta(seconds=3 * of_the_wait))) == [[2]] * 2
    assert incidents(run_dir, "outcome") == ["recovered"]
