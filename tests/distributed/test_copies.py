"""A group's ranks copy their state to the fast tier together, and are judged together."""

import os
import random
import signal

import pytest
import ray
import torch
import torch.distributed as dist

import raykeep
from raykeep.fast_tier import client
from raykeep.store.folder import RunFolder
from tests.support.copies import damage
from tests.support.runs import incidents, status
from tests.support.states import assert_same


class Policy(raykeep.KeptActor):
    transient = ("faults", "updates")

    def __init__(self, faults, noise=0.0):
        from torch.distributed.fsdp import fully_shard

        self.faults, self.updates, self.noise = faults.of(dist.get_rank()), 0, noise
        self.faults.hook()
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(7, 33), torch.nn.Linear(33, 3))
        fully_shard(self.model[0]), fully_shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        torch.manual_seed(dist.get_rank())

    def backward(self, *, syncs=True, dear_on=(0, 1)):
        self.model.set_requires_gradient_sync(syncs)
        # One draw for each element, as with a single draw two replays may agree by chance.
        noise = torch.tensor([random.SystemRandom().random() for _ in range(28)]).view(4, 7)
        batch = torch.rand(4, 7) * (1 + self.noise * noise)
        self.model(batch).square().mean().backward()
        if dist.get_rank() in dear_on:
            self.faults.make_dear()

    def train(self, dear_on=(0, 1)):
        self.backward(dear_on=dear_on)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.updates += 1

    def alone(self):
        self.faults.make_dear()

    @raykeep.readonly
    def process(self):
        return os.getpid(), self.updates

    @raykeep.readonly
    def weights(self):
        return {name: each.full_tensor() for name, each in self.model.state_dict().items()}


def kill(group):
    """Returns the updates that each rank's recovery has computed again."""
    os.kill(ray.get(group.process.remote())[1][0], signal.SIGKILL)
    ray.get(group.weights.remote())  # which needs both, and so finds the new processes
    return [updates for _, updates in ray.get(group.process.remote())]


def test_ranks_load_their_copies_and_end_as_an_undisturbed_run(cluster, tmp_path, faults):
    def play(name, kill):
        replayed = []
        with raykeep.start(tmp_path / name) as run:
            group = Policy.options(name="policy").group(2, faults)
            for step in run.steps(5, progress=False):
                if step == 1 and name == "killed":
                    faults.of(0).arm("after-copy-write")
                ray.get(group[0].alone.remote())  # so that the journals differ in length
                if step == 3:
                    ray.get(group.backward.remote(syncs=False))
                    replayed.append(kill(group))
                ray.get(group.train.remote(dear_on=(1,) if step == 2 else (0, 1)))
                if step == 4 and name == "killed":
                    damage(RunFolder(run.path), lambda found: found[0])
                if step in (0, 4):
                    replayed.append(kill(group))
            return ray.get(group.weights.remote())[0], replayed

    expected, _ = play("calm", lambda group: None)
    weights, replayed = play("killed", kill)
    assert_same(weights, expected)
    assert (faults.armed(), replayed) == ([], [[0, 0], [0, 0], [1, 1]])
    assert incidents(tmp_path / "killed", "check") == ["identical"] * 4
    done = incidents(tmp_path / "killed", "done")
    assert all("from the fast tier" in each for each in done)
    assert "replayed 1 call;" in done[2]  # `process`, as the copy has the gradients held back


class Publisher(raykeep.KeptActor):
    transient = ("faults",)

    def __init__(self, faults):
        from torch.distributed.fsdp import fully_shard

        self.faults, self.model = faults.of(dist.get_rank()), fully_shard(torch.nn.Linear(4, 4))
        self.faults.hook()

    def train(self):
        self.model.weight.data.fill_(value := random.SystemRandom().randrange(1 << 20))
        self.faults.make_dear()
        return value, raykeep.publish(self.model)


def test_a_call_that_is_made_again_publishes_its_new_weights(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        group = Publisher.group(2, faults)
        for _ in run.steps(1, progress=False):
            faults.of(1).arm("after-copy-write")
            (first, version), (second, _) = ray.get(group.train.remote())
            assert version.load({})["weight"][:, 0].tolist() == [first, first, second, second]
    assert (faults.armed(), incidents(run_dir, "check")) == ([], ["identical"])


@pytest.mark.long
def test_noisy_ranks_lose_no_step_with_the_fast_tier_gone(cluster, run_dir, faults):
    class Death(Exception):
        pass

    def launch(dies_at=None):
        with raykeep.start(run_dir) as run:
            group = Policy.options(name="policy").group(2, faults, 1e-4)
            for step in run.steps(5, progress=False):
                if step == dies_at:
                    raise Death
                ray.get(group.train.remote())
                if step == 1:
                    client.end(RunFolder(run.path))
                    assert kill(group) == [2, 2]

    with pytest.raises(Death):
        launch(3)
    launch()
    assert incidents(run_dir, "outcome", "check", "steps_lost") == [("recovered", "rounding", 0)]
    assert status(run_dir)["check"] == "rounding"
