import json
import os

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raykeep
from raykeep import checkpoint
from tests.support.exports import command
from tests.support.runs import run_python
from tests.support.states import assert_same


@pytest.fixture
def model(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter)
    return model


def assert_opens_as(folder, weights):
    loaded, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, torch_dtype="auto"
    )
    assert not any(report.values())
    assert_same(dict(loaded.state_dict()), dict(weights))
    assert AutoTokenizer.from_pretrained(folder)("What is 1")["input_ids"] == [2, 3, 7]
    return loaded


def test_a_live_model_is_exported_sharded_cast_and_tied(model, tiny_model, tmp_path):
    tokenizer, out = AutoTokenizer.from_pretrained(tiny_model), tmp_path / "out"
    checkpoint.export(model, out, tokenizer)
    checkpoint.export(model, out, tokenizer, dtype=torch.bfloat16, shard_size="20KB", budget="1MiB")
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in out.glob("*.safetensors")} == set(index.values())
    assert len(set(index.values())) == 3
    assert "lm_head.weight" not in index
    loaded = assert_opens_as(out, model.bfloat16().state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.config._attn_implementation == model.config._attn_implementation
    assert os.listdir(tmp_path) == ["out"]


def test_a_head_that_training_untied_is_not_tied_again(model, tiny_model, tmp_path):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    checkpoint.export(model, tmp_path, AutoTokenizer.from_pretrained(tiny_model))
    assert_opens_as(tmp_path, model.state_dict())


def test_a_checkpoint_is_exported_by_the_command(model, tiny_model, tmp_path):
    weights = {f"module._orig_mod.{key}": tensor for key, tensor in model.state_dict().items()}
    checkpoint.save({"ema": {"x": torch.ones(1)}, "net": weights, "other": {1}}, tmp_path / "c")
    arguments = "export", tmp_path / "c", tmp_path / "out"
    assert "with --base" in command(*arguments, code=1)
    arguments += "--base", tiny_model
    assert "--key: 'net', 'ema'" in command(*arguments, code=1)
    arguments += "--key", "net"
    assert "'int8' is not one of" in command(*arguments, "--dtype", "int8", code=1)
    assert os.listdir(tmp_path) == ["c"]
    command(*arguments, "--dtype", "float16")
    assert_opens_as(tmp_path / "out", model.half().state_dict())
    assert "1 checked, none damaged" in command("verify", tmp_path / "out")

    (tmp_path / "out/notes.txt").touch()
    assert "holds notes.txt, which no export wrote" in command(*arguments, code=1)
    assert "which no export wrote" in command(
        *arguments[:2], tmp_path / "c", *arguments[3:], code=1
    )
    assert "no checkpoint at" in command("export", tmp_path / "absent", tmp_path / "new", code=1)


class Tuner(raykeep.KeptActor):
    def __init__(self, base):
        self.model = AutoModelForCausalLM.from_pretrained(base)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        # Weights that are views: two of one buffer, as fused layers have them, and one turned.
        mlp = self.model.model.layers[0].mlp
        mlp.gate_proj.weight.data, mlp.up_proj.weight.data = torch.randn(2, 64, 32)
        mlp.down_proj.weight.data = torch.randn(64, 32).T

    def train(self):
        tokens = torch.tensor([[2, 3, 7, 4]])
        self.model(tokens, labels=tokens).loss.backward()
        self.optimizer.step()
        return {key: tensor.clone() for key, tensor in self.model.state_dict().items()}


def test_a_run_is_verified_and_exported_without_unpickling(cluster, tiny_model, run_dir, tmp_path):
    with raykeep.start(run_dir, config={"model": str(tiny_model)}) as run:
        tuner = Tuner.remote(tiny_model)
        weights = []
        for step in run.steps(3):
            if step == 2:
                break  # so that the last step is no snapshot
            weights.append(ray.get(tuner.train.remote()))
            run.checkpoint()
    assert "none damaged" in command("verify", run_dir)
    command("export", run_dir, tmp_path / "out")
    assert_opens_as(tmp_path / "out", weights[1])

    *_, newest = sorted(run_dir.glob("actors/Tuner/checkpoints/*/*.safetensors"))
    os.truncate(newest, 5000)
    *_, segment = sorted(run_dir.glob("actors/Tuner/journal/*.log"))
    os.truncate(segment, 10)
    report = json.loads(command("verify", run_dir, "--json", code=1))
    first, second = (each["problem"] for each in report["problems"])
    assert f"{newest} has 5000 bytes" in first
    assert "is missing from the journal" in second
    assert "cannot export Tuner's weights of step 2" in command(
        "export", run_dir, tmp_path / "out", code=1
    )
    assert_opens_as(tmp_path / "out", weights[1])


RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM
from raykeep import checkpoint

base, folder = sys.argv[1:]

def work(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=3)
    model = AutoModelForCausalLM.from_pretrained(base)
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,)))
    dcp.save({"model": model}, storage_writer=checkpoint.StagedWriter(f"{folder}/c"))
    checkpoint.export(model, f"{folder}/live", AutoTokenizer.from_pretrained(base))
    assert os.path.exists(f"{folder}/live/config.json")
    # No destroy_process_group: in torch 2.6 it holds the GIL and joins a thread that may need it.

torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


def test_fsdp_ranks_export_without_gathering(tiny_model, tmp_path):
    run_python(tmp_path, "-c", RANKS, tiny_model, tmp_path, env={"OMP_NUM_THREADS": "1"})
    command("export", tmp_path / "c", tmp_path / "stored", "--base", tiny_model)
    weights = AutoModelForCausalLM.from_pretrained(tiny_model).state_dict()
    for name in ("live", "stored"):
        assert assert_opens_as(tmp_path / name, weights).config.architectures == [
            "LlamaForCausalLM"
        ]
    assert not list(tmp_path.glob(".*"))
