"""A run is tied to the pretrained weights that it began with."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raykeep import RaykeepError
from raykeep.history.settings import Settings
from raykeep.recipes.models import pretrained as pretrained_module
from raykeep.recipes.models.building import build
from raykeep.recipes.models.model_files import weight_files
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.upgrades import model_sample
from tests.support.grpo import GRPO, train_here
from tests.support.runs import metrics, run_python, status
from tests.support.tiny_model import tiny_overrides


def fingerprint(folder):
    return model_sample.of_weights(weight_files(folder))


@pytest.mark.parametrize("name", ["model.safetensors", "model-00002-of-00002.safetensors"])
def test_the_fingerprint_follows_one_layer_of_many_and_no_other_file(tmp_path, name):
    weights = {f"layer{n}": torch.zeros(30_000) for n in range(100)}
    save_file(weights, tmp_path / name)
    before = fingerprint(tmp_path)
    save_file({"other": torch.ones(3)}, tmp_path / "consolidated.safetensors")
    assert fingerprint(tmp_path) == before
    save_file(weights | {"layer57": torch.ones(30_000)}, tmp_path / name)
    assert fingerprint(tmp_path) != before


@pytest.mark.parametrize("changed", ["model-00001-of-00001.safetensors", "extra.safetensors"])
def test_the_fingerprint_follows_every_shard_that_the_index_names(tmp_path, changed):
    shards = {"a": "model-00001-of-00001.safetensors", "b": "extra.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in shards.values():
        save_file({"w": torch.zeros(9)}, tmp_path / name)
    before = fingerprint(tmp_path)
    save_file({"w": torch.ones(9)}, tmp_path / changed)
    assert fingerprint(tmp_path) != before


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": 3}'])
def test_a_damaged_index_is_named(tmp_path, text):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(RaykeepError, match=r"index\.json has no readable weight_map"):
        fingerprint(tmp_path)


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(path, at=-1):
    """Flips one bit of the weights, or adds a space to any other file."""
    data = bytearray(path.read_bytes())
    if path.suffix == ".safetensors":
        data[at] ^= 1
    path.write_bytes(data if path.suffix == ".safetensors" else data + b" ")


def require_resumable(base, stored):
    hashes = Pretrained.find(str(base)).fixed_settings()
    Settings.of(hashes, hashes, False).require_allowed("the folder", stored)


EDITS = [
    ("model.safetensors", "model_hash was"),
    ("config.json", "model_files was"),
    ("tokenizer.json", "model_files was"),
]


@pytest.mark.parametrize(("name", "said"), EDITS)
def test_a_resume_notices_an_edit_of_any_file(base, name, said):
    stored = Pretrained.find(str(base)).fixed_settings()
    (base / "README.md").write_text("no part of the model")
    require_resumable(base, stored)
    edit(base / name)
    with pytest.raises(RaykeepError, match=said):
        require_resumable(base, stored)


def test_the_runs_of_earlier_releases_are_held_to_what_they_stored(base):
    sampled = {"model_weights": fingerprint(base)}
    require_resumable(base, {})
    require_resumable(base, sampled)
    edit(base / "model.safetensors")
    with pytest.raises(RaykeepError, match="model_weights was"):
        require_resumable(base, sampled)


@pytest.mark.parametrize(("name", "said"), EDITS)
def test_an_actor_that_starts_after_an_edit_does_not_read_the_model(base, name, said):
    sent = pickle.dumps(Pretrained.find(str(base)))
    pretrained_module._found.clear()  # as in a new process
    built = build(pickle.loads(sent), torch.device("cpu"), torch.float32)
    built.read_weights()
    edit(base / name)
    with pytest.raises(RaykeepError, match=f"has changed since the job started: {said}"):
        build(pickle.loads(sent), torch.device("cpu"), torch.float32)
    with pytest.raises(RaykeepError, match=said):
        built.read_weights()  # which an engine puts off


def test_a_loaded_model_does_not_follow_an_edit(base):
    model = Pretrained.find(str(base)).model()
    before = [each.clone() for each in model.parameters()]
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(-1000, 2)
        file.write(bytes(1000))
    assert all(map(torch.equal, model.parameters(), before))


def test_a_resume_on_other_weights_is_refused_and_loses_nothing(
    cluster, tiny_model, tmp_path, run_dir
):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    command = *GRPO, *tiny_overrides(path.parent), f"run_dir={run_dir}"
    train_here(*command[2:], "steps=1")
    first = metrics(run_dir)

    save_file({key: 2 * value for key, value in load_file(path).items()}, path, {"format": "pt"})
    refusal = run_python(tmp_path, *command, "steps=2", code=1, env={"RAY_ADDRESS": cluster})
    assert "model_weights was" in refusal.stderr
    assert (status(run_dir)["launch"], status(run_dir)["incidents"]) == (1, [])

    shutil.copy(tiny_model / path.name, path)
    train_here(*command[2:], "steps=2")
    assert (metrics(run_dir)[:1], status(run_dir)["step"]) == (first, 2)
