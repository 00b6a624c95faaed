"""A resume does what its script says, or refuses by name and changes nothing."""

import shutil
import uuid
from pathlib import Path

import pytest
import ray
import torch

import raykeep
from tests.support.local_job import LocalJob


class Configured(raykeep.KeptActor):
    transient = ("client",)

    def __init__(self, settings):
        torch.manual_seed(settings["seed"])
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), settings["rate"])
        self.limit, self.count = 2 * settings["half"], settings["first"]
        self.client, self.output = None, Path(settings["home"], "output")

    @raykeep.setup
    def connect(self, url):
        self.client = url

    @raykeep.setup
    def add_a_table(self):
        self.table = torch.ones(2)

    def train(self):
        self.count += 1
        self.model.weight.data += 1

    @raykeep.readonly
    def look(self):
        return self.count, self.optimizer.param_groups[0]["lr"], self.client, hasattr(self, "table")


def launch(run_dir, *setups, **changes):
    """Takes one step, with a death after it, and returns what the actor then holds."""
    settings = {
        "seed": 0,
        "rate": 0.1,
        "half": 1,
        "first": 0,
        "unused": 0,
        "home": "/old",
    } | changes
    with LocalJob(run_dir, Configured, settings) as job:
        for setup in setups:
            job.call(*setup)
        step = job.begin()
        job.call("train")
        job.commit(step)
        before = job.call("look")
        assert (job.kill(), job.call("look")) == ("identical", before)
        return before


def test_new_arguments_and_new_setup_calls_take_effect(run_dir, capsys):
    assert launch(run_dir, ("connect", "a")) == (1, 0.1, "a", False)
    assert launch(run_dir, ("connect", "b"), unused=1, home="/new") == (2, 0.1, "b", False)
    assert launch(run_dir, ("connect", "b"), rate=0.5) == (3, 0.5, "b", False)
    assert "the argument settings of __init__: optimizer.defaults.lr" in capsys.readouterr().err
    assert launch(run_dir, ("add_a_table",), ("connect", "c"), rate=0.5) == (4, 0.5, "c", True)


@pytest.mark.parametrize(("name", "attribute"), [("first", "count"), ("seed", "model")])
def test_one_that_the_checkpoint_would_overwrite_is_refused(run_dir, name, attribute):
    launch(run_dir)
    with pytest.raises(raykeep.RaykeepError, match=f"argument settings of __init__: {attribute}"):
        launch(run_dir, **{name: 7})
    assert launch(run_dir)[0] == 2


def test_ray_remote_on_a_kept_class_is_refused():
    for decorator in (ray.remote, ray.remote(num_cpus=0)):
        with pytest.raises(
            raykeep.RaykeepError, match=r"Configured is a KeptActor, and ray\.remote"
        ):
            decorator(Configured)


@pytest.mark.parametrize("uri", ["s3://bucket/run", Path("gs://bucket/run"), "file:///run"])
def test_a_uri_is_not_taken_for_a_path(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (lambda: raykeep.start(uri).__enter__(), lambda: raykeep.checkpoint.save({}, uri)):
        with pytest.raises(raykeep.RaykeepError, match="is a URI"):
            use()
    assert list(tmp_path.iterdir()) == []


class Pretrained(raykeep.KeptActor):
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder)


def test_a_model_may_be_loaded_from_another_place(run_dir, tiny_model, tmp_path, monkeypatch):
    for step, folder in enumerate([tiny_model, shutil.copytree(tiny_model, tmp_path / "moved")]):
        # As in a new process, where text has other hashes.
        monkeypatch.setattr("transformers.GenerationConfig.__hash__", lambda _, n=step: 1000 + n)
        with LocalJob(run_dir, Pretrained, Path(folder)) as job:
            assert job.begin() == step
            job.commit(step)


class Recomputing(Pretrained):
    def __init__(self, folder, how):
        super().__init__(folder)
        self.model.model.layers[0].self_attn.attention_dropout = 0.1 * len(how)
        if how:
            self.model.gradient_checkpointing_enable()

    @raykeep.readonly
    def look(self):
        layer = self.model.model.layers[0]
        return self.model.is_gradient_checkpointing, layer.self_attn.attention_dropout


def test_a_models_settings_follow_the_arguments_both_ways(run_dir, tiny_model):
    for step, how in enumerate(["", "on", ""]):
        with LocalJob(run_dir, Recomputing, Path(tiny_model), how) as job:
            assert job.begin() == step
            job.commit(step)
            wanted = bool(how), 0.1 * len(how)
            assert (job.call("look"), job.kill(), job.call("look")) == (wanted, "identical", wanted)


class Tagging(raykeep.KeptActor):
    def __init__(self, tag):
        if tag:
            self.tag = tag

    def retag(self):
        self.tag = uuid.uuid4().hex
        return self.tag

    @raykeep.readonly
    def look(self):
        return self.tag


def test_an_attribute_that_is_newer_than_the_checkpoint_is_checked_too(run_dir):
    with LocalJob(run_dir, Tagging, "") as job:
        step = job.begin()
        job.commit(step)
    with LocalJob(run_dir, Tagging, "first") as job:
        job.begin()
        tag = job.call("retag")
        assert (job.kill(), job.call("look")) == ("identical", tag)
