"""With no --step, `raykeep export` gives the model of the last finished step, or fails."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import raykeep
from raykeep import recipes
from raykeep.actor.saving.checkpointer import Checkpointer
from raykeep.cli import export
from raykeep.distributed.identity import ActorIdentity
from tests.support import in_process, local_job
from tests.support.exports import command, logits, opened
from tests.support.local_job import LocalJob

RECIPE = {"recipe": "grpo", "lora.rank": 0}


def zeros():
    layer = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
    layer.weight.zero_()
    return layer


class Policy(raykeep.KeptActor):
    def __init__(self):
        self.model, self.average = zeros(), zeros()

    def train(self):
        self.model.weight += 1

    def publish(self, name="model", dtype=None):
        return raykeep.publish(getattr(self, name), dtype=dtype)


@pytest.fixture
def job(run_dir, tmp_path, monkeypatch):
    """It saves only at step 0, and where a test asks."""
    for module in (in_process, local_job):
        monkeypatch.setattr(module, "IDENTITY", ActorIdentity("policy"))
    monkeypatch.setattr(Checkpointer, "is_overdue", lambda *_, **__: False)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    with LocalJob(run_dir, Policy) as job:
        job.begin()
        yield job


def words(job, *more):
    top = job.folder.path.parent
    return "export", job.folder.path, top / "out", "--base", top / "base", *more


def exported(job, *more):
    command(*words(job, *more))
    return load_file(job.folder.path.parent / "out/model.safetensors")["weight"]


def refusal(job, *more):
    said = command(*words(job, *more), code=1)
    assert not (job.folder.path.parent / "out").exists()
    return said


def step(job, number, *calls):
    for each in ["train", *calls]:
        job.actors.save(["policy"]) if each == "save" else job.call(*each.split())
    job.commit(number)


def test_older_weights_are_refused_with_the_ways_to_go_on(job):
    assert "has finished no step" in refusal(job)
    step(job, 0)
    assert "--step takes" not in refusal(job)
    job.committer.end_on_a_snapshot()
    step(job, 1)
    assert "--step takes 1" in (said := refusal(job))
    assert "to save step 2, resume the run with a total of 2" in said
    assert exported(job, "--step", 1).mean() == 1
    job.committer.end_on_a_snapshot()
    assert exported(job).mean() == 2


def test_a_save_counts_only_if_it_is_of_the_steps_end(job):
    step(job, 0, "save", "train")
    job.call("train")
    job.actors.save(["policy"])  # in a step that is not finished
    refusal(job)
    step(job, 1, "save")
    job.call("train")
    assert exported(job).mean() == 4


def test_a_damaged_save_is_not_made_up_for_by_an_older_one(job):
    step(job, 0, "save")
    step(job, 1, "save")
    os.truncate(max(job.folder.path.glob("actors/*/checkpoints/*/*.safetensors")), 100)
    assert "has 100 bytes" in refusal(job)


@pytest.mark.parametrize("config", [{}, RECIPE | {"recipe": "mine.py:train"}])
def test_what_a_users_actor_has_published_is_not_taken_for_its_model(job, config):
    job.claim.update(config=config)
    step(job, 0, "publish average")
    assert "were not saved" in refusal(job)


def test_a_recipes_version_counts_if_it_is_the_last_call_and_no_cast(job):
    job.claim.update(config=RECIPE)
    step(job, 0, "publish", "train")
    refusal(job)
    step(job, 1, "publish model bfloat16")
    assert "--dtype bfloat16 gives" in refusal(job)
    assert exported(job, "--dtype", "bfloat16").mean() == 3
    step(job, 2, "publish")
    job.call("train")
    job.call("publish")
    assert torch.equal(exported(job), torch.full((4, 4), 4.0))


def test_it_follows_a_live_run_that_deletes_what_it_is_reading(job, monkeypatch):
    job.claim.update(config=RECIPE)
    step(job, 0, "publish")
    write = export._write

    def overtaken(model, *others):
        monkeypatch.setattr(export, "_write", write)
        job.folder.mark.write_bytes(later)
        raykeep.util.disk.remove_tree(model.checkpoint.folder)
        write(model, *others)

    earlier = job.folder.mark.read_bytes()
    step(job, 1, "publish")
    later = job.folder.mark.read_bytes()
    job.folder.mark.write_bytes(earlier)
    monkeypatch.setattr(export, "_write", overtaken)
    assert exported(job).mean() == 2


class WithATrainer(raykeep.KeptActor):
    def __init__(self):
        self.reference, self.trainer = zeros(), SimpleNamespace(policy=zeros())

    def train(self):
        self.trainer.policy.weight += 1


def test_a_reference_is_not_taken_for_a_policy_that_lies_deeper(run_dir, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    with LocalJob(run_dir, WithATrainer) as job:
        job.begin()
        step(job, 0)
        job.committer.end_on_a_snapshot()
        assert "--key: 'reference', 'trainer.policy'" in refusal(job)
        assert exported(job, "--key", "trainer.policy").mean() == 1


def test_the_model_in_the_runs_settings_is_never_replaced(job, tiny_model, tmp_path):
    raykeep.checkpoint.export(model := opened(tiny_model), out := tmp_path / "out")
    step(job, 0, "save")
    job.claim.update(config={"model": str(out)})
    assert "never replaces" in command(*words(job), code=1)
    with pytest.raises(raykeep.RaykeepError, match="never replaces"):
        raykeep.checkpoint.export(model, out)


class WithAnOverride(raykeep.KeptActor):
    def __init__(self, base):
        self.model = opened(base, rms_norm_eps=0.5)

    def train(self):
        return logits(self.model)


def test_the_config_is_the_one_that_was_trained_with(run_dir, tiny_model, tmp_path):
    with LocalJob(run_dir, WithAnOverride, tiny_model) as job:
        job.claim.update(config={"model": str(tiny_model)})
        job.begin()
        expected = job.call("train")
        job.commit(0)
        job.committer.end_on_a_snapshot()
    command("export", run_dir, tmp_path / "out")
    assert torch.equal(logits(opened(tmp_path / "out")), expected)
    assert not torch.equal(logits(opened(tiny_model)), expected)


@pytest.mark.parametrize("name", ["model", "previous-model"])
def test_a_recipe_does_not_start_from_its_own_result(run_dir, tiny_model, tmp_path, name):
    shutil.copytree(tiny_model, run_dir / name)
    (link := tmp_path / "link").symlink_to(run_dir / name)
    config = SimpleNamespace(run_dir=str(run_dir), model=str(link))
    with pytest.raises(raykeep.RaykeepError, match="this run's own result"):
        recipes.start_run(config, recipes.Pretrained.find(config.model))
