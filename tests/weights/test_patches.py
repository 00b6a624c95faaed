"""Sharded weights that are published as patches, through deaths and damage."""

import pytest
import ray
import torch

import raykeep
from tests.support.runs import cli, incidents, kill_actor
from tests.support.states import assert_same

pytestmark = pytest.mark.usefixtures("cluster")


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(700, 1001)


class Trainer(raykeep.KeptActor):
    transient = ("was_restoring",)

    def __init__(self):
        from torch.distributed.fsdp import fully_shard

        self.model, self.was_restoring = fully_shard(layer()), raykeep.restoring()

    @torch.no_grad()
    def train(self, step):
        self.model.weight.to_local().view(-1)[step::200] += 1

    def publish(self, dtype=torch.bfloat16):
        return raykeep.publish(self.model, keep=1, dtype=dtype)

    @raykeep.readonly
    def weight(self):
        return self.model.weight.detach().full_tensor().bfloat16(), self.was_restoring


class Engine(raykeep.KeptActor):
    transient = ("model", "checksum", "fused")

    def __init__(self):
        self.model, self.checksum = layer().bfloat16(), None

    @raykeep.latest
    def load(self, version):
        """Returns whether its second copy, in a layout of its own, needed only the changes."""
        version.load(self.model)
        if (changes := version.changes(self.checksum)) is None:
            self.fused = self.model.weight.detach().flatten().clone()
        for _, positions, values in changes or ():
            self.fused[positions] = values
        self.checksum = version.checksum()
        return changes is not None

    @raykeep.readonly
    def weights(self):
        return self.model.weight.detach(), self.fused.view_as(self.model.weight)


def training(run_dir, steps, *, kills=(), loads_first=True):
    patched, restoring = [], []
    with raykeep.start(run_dir) as run:
        trainer = Trainer.options(name="trainer").group(2)
        engine = Engine.options(name="engine").remote()
        for step in run.steps(steps):
            if not loads_first:
                ray.get(engine.weights.remote())
            if step in kills:
                kill_actor(run_dir, kills[step])
            trainer.train.remote(step)
            patched.append(ray.get(engine.load.remote(trainer.publish.remote()[0])))
            expected, was_restoring = ray.get(trainer.weight.remote())[0]
            assert_same(ray.get(engine.weights.remote()), (expected, expected))
            restoring.append(was_restoring)
    return patched, restoring


@pytest.mark.long
def test_readers_follow_the_ranks_patches_through_deaths_and_a_resume(run_dir):
    patched, restoring = training(run_dir, 6, kills={2: "trainer/1", 4: "engine"})
    assert patched == [False, True, True, True, True, True]
    assert restoring == [False] * 2 + [True] * 4
    assert set(incidents(run_dir, "check")) == {"identical"}
    assert training(run_dir, 7) == ([True], [False])
    assert len(list(run_dir.glob("versions/trainer.6/rank-00001/*.patch"))) == 6
    assert cli("verify", run_dir).returncode == 0


@pytest.mark.long
def test_damage_to_the_file_that_all_versions_share_leaves_the_run_resumable(run_dir, capfd):
    for steps in (2, 4):
        training(run_dir, steps)
    shared = list(run_dir.glob("versions/*/rank-00000/*.safetensors"))
    assert (len(shared), len({each.stat().st_ino for each in shared})) == (2, 1)
    shared[0].write_bytes(bytes(shared[0].stat().st_size))
    with pytest.raises(raykeep.RaykeepError, match="load cannot be made again, so publish anew"):
        training(run_dir, 6, loads_first=False)
    assert training(run_dir, 6)[0] == [False, True, True, True]
    assert "goes back to its snapshot of step 2" in "".join(capfd.readouterr())


def test_a_dtype_that_is_not_floating_point_is_refused(run_dir):
    with raykeep.start(run_dir), pytest.raises(raykeep.RaykeepError, match="'int8' is not one of"):
        ray.get(Trainer.group(1).publish.remote("int8"))
