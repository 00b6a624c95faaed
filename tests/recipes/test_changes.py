"""The policy takes every change that a recipe allows, and keeps what it has learnt."""

import shutil

import pytest
import torch

import raykeep
from raykeep.cli.config import build, locate, read_layers
from raykeep.recipes.grpo.config import GrpoConfig
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.policy import AdapterPolicy, Policy
from raykeep.recipes.roles.rollout import Rollout
from tests.support.local_job import LocalJob
from tests.support.tiny_model import tiny_overrides

CHANGES = (
    *("training.learning_rate=1e-2", "training.weight_decay=0.5", "training.schedule=cosine"),
    *("training.clip=0.1", "training.updates=1", "training.kl_weight=0", "training.loss_type=dapo"),
    *("sampling.temperature=0.5", "task.largest=2", "policy.micro_batch=5", "steps=9"),
    "training.gradient_checkpointing=true",
)


class Looking:
    @raykeep.readonly
    def look(self):
        group = self.optimizer.param_groups[0]
        modules = [
            (m.training, vars(m).get("gradient_checkpointing")) for m in self.model.modules()
        ]
        settings = group["lr"], group["weight_decay"], self.model.name_or_path, modules
        return settings, [each.tolist() for each in group["params"]]


class Full(Looking, Policy):
    pass


class Adapter(Looking, AdapterPolicy):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "rank"), [(Full, 0), pytest.param(Adapter, 2, marks=pytest.mark.long)]
)
def test_each_change_is_taken_and_then_undone(run_dir, tiny_model, tmp_path, cls, rank):
    def arguments(model, *changes):
        layers = read_layers(
            locate("grpo"), [*tiny_overrides(model), f"lora.rank={rank}", *changes]
        )
        return build(GrpoConfig, layers), Pretrained.find(str(model))

    first = arguments(tiny_model)
    changed = arguments(shutil.copytree(tiny_model, tmp_path / "moved"), *CHANGES)
    samples, learnt = Rollout(*first).generate(["What is 1 + 2?"] * 4), None
    for given in (first, changed, first):
        wanted, _ = cls(*given).look()
        with LocalJob(run_dir, cls, *given, config=given[0].fixed_settings()) as job:
            step = job.begin()
            settings, weights = job.call("look")
            assert (settings, weights) == (wanted, learnt or weights)
            job.call("train", samples, torch.linspace(-1, 1, 4), None, 5e-3)
            job.commit(step)
            job.committer.end_on_a_snapshot()
            _, learnt = job.call("look")
            assert learnt != weights
