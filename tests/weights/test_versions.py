"""`setup`, `latest`, `transient` and published weights, on real torch actors."""

import gc
import os
import threading

import pytest
import ray
import torch

import raykeep
from tests.support.runs import incidents, kill_actor
from tests.support.states import assert_same

pytestmark = pytest.mark.usefixtures("cluster", "no_copies")


def network():
    return torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Dropout(), torch.nn.Tanh())


class Trainer(raykeep.KeptActor):
    transient = ("lock",)

    @raykeep.setup
    def build(self, seed):
        torch.manual_seed(seed)
        self.lock = threading.Lock()
        self.model = network()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def accumulate(self):
        with self.lock:
            self.model(torch.randn(4, 600)).square().mean().backward()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def publish(self):
        return raykeep.publish(self.model, keep=1)

    @raykeep.readonly
    def publish_wrongly(self):
        return raykeep.publish(self.model)

    @raykeep.readonly
    def weights(self):
        return dict(self.model.state_dict())


class Sampler(raykeep.KeptActor):
    transient = ("model", "loads")

    def __init__(self):
        gc.disable()  # a version must not wait for a collection to be released
        torch.manual_seed(1)
        self.model = network()
        self.loads = 0
        self.sums = []

    @raykeep.latest
    def load(self, version):
        version.load(self.model)
        self.loads += 1

    def remember(self):
        self.sums.append(self.model[0].weight.sum().item())

    @raykeep.readonly
    def sample(self):
        return self.model(torch.randn(600)).sum().item(), self.sums

    @raykeep.readonly
    def loads_since_start(self):
        return self.loads


def training(run_dir, steps, during=lambda *_: None):
    with raykeep.start(run_dir) as run:
        trainer = Trainer.options(name="trainer").remote()
        sampler = Sampler.options(name="sampler").remote()
        trainer.build.remote(0)
        for step in run.steps(steps):
            trainer.accumulate.remote()
            if step == 2:
                run.checkpoint()  # with gradients waiting
            trainer.accumulate.remote()
            trainer.update.remote()
            sampler.load.remote(trainer.publish.remote())
            if step == 3:
                sampler.remember.remote()
            run.log(sample=ray.get(sampler.sample.remote()))
            during(step, trainer, sampler)
        return ray.get([trainer.weights.remote(), sampler.sample.remote()])


@pytest.fixture(scope="module")
def undisturbed(cluster, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("undisturbed") / "run"
    return run_dir, training(run_dir, 8)


def test_only_the_versions_that_a_restore_needs_are_kept(undisturbed):
    run_dir, _ = undisturbed
    # The newest, and the one that `remember` would be replayed on.
    assert sorted(os.listdir(run_dir / "versions")) == ["trainer.3", "trainer.7"]


def test_a_retired_version_goes_at_the_next_publish_or_else_at_the_next_step(run_dir):
    def stored():
        return sorted(str(path.relative_to(run_dir)) for path in run_dir.rglob("trainer.[0-9]"))

    seen = []
    with raykeep.start(run_dir) as run:
        trainer = Trainer.options(name="trainer").remote()
        trainer.build.remote(0)
        for step in run.steps(5):
            seen.append(stored())
            if step < 3:
                ray.get(trainer.publish.remote())
                seen.append(stored())
    assert seen[4:] == [
        [".leases/retired/trainer.0", "versions/trainer.1"],
        ["versions/trainer.1", "versions/trainer.2"],
        [".leases/retired/trainer.1", "versions/trainer.2"],
        ["versions/trainer.2"],
    ]


def test_deaths_change_no_bit_and_replay_skips_replaced_calls(undisturbed, run_dir):
    def kill(step, trainer, sampler):
        if step == 6:
            kill_actor(run_dir, "trainer")
            kill_actor(run_dir, "sampler")
            assert ray.get(sampler.loads_since_start.remote()) == 2
            with pytest.raises(raykeep.RaykeepError, match="not @readonly"):
                ray.get(trainer.publish_wrongly.remote())

    assert_same(training(run_dir, 8, kill), undisturbed[1])
    assert {*incidents(run_dir, "check")} == {"identical"}


def test_a_version_lost_to_a_power_cut_is_published_again(undisturbed, run_dir):
    training(run_dir, 6)
    (shard,) = (run_dir / "versions/trainer.5").glob("*.safetensors")
    shard.write_bytes(bytes(shard.stat().st_size))
    assert_same(training(run_dir, 8), undisturbed[1])


def test_a_checkpoint_links_the_weights_that_were_just_published(run_dir):
    with raykeep.start(run_dir) as run:
        trainer = Trainer.options(name="trainer").remote()
        trainer.build.remote(0)
        for method in (trainer.accumulate, trainer.update, trainer.publish):
            method.remote()
        run.checkpoint()
    (published,) = (run_dir / "versions").glob("*/*.safetensors")
    newest = max((run_dir / "actors/trainer/checkpoints").iterdir())
    assert any(shard.samefile(published) for shard in newest.iterdir())


class Unseeded(raykeep.KeptActor):
    transient = ("projection",)

    def __init__(self):
        self.secret = os.urandom(8)
        self.projection = torch.randn(3)

    @raykeep.readonly
    def both(self):
        return self.secret, self.projection.tolist()


def test_what_init_drew_at_random_survives_a_death_and_a_resume(run_dir):
    seen = []
    for steps in (1, 2):
        with raykeep.start(run_dir) as run:
            actor = Unseeded.options(name="actor").remote()
            for _ in run.steps(steps):
                seen.append(ray.get(actor.both.remote()))
                if steps == 1:
                    kill_actor(run_dir, "actor")
                    seen.append(ray.get(actor.both.remote()))
    assert seen == [seen[0]] * 3
