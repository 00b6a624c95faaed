"""A run is tied to the pretrained weights that it began with."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from raykeep import RaykeepError
from raykeep.recipes.models.model_files import fingerprint
from tests.support.grpo import GRPO, train_here
from tests.support.runs import metrics, run_python, status
from tests.support.tiny_model import tiny_overrides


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
