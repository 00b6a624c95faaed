"""A model that is built without storage, and the names of a mixture of experts."""

import pytest
import ray
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import raykeep
from raykeep.cli.recipe import read_config
from raykeep.recipes.config import Lora
from raykeep.recipes.engines.updates import Update
from raykeep.recipes.models import lora, sharding, weight_files
from raykeep.recipes.models.building import build
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles import process
from tests.support.grpo import train_here
from tests.support.runs import cli
from tests.support.states import assert_same
from tests.support.tiny_model import tiny_overrides, write_tiny_model

CPU = torch.device("cpu")


def tensors_in(folder):
    return dict(sorted(safetensors.torch.load_file(folder / "model.safetensors").items()))


def everything(model):
    return {
        n: t.detach().cpu() for n, t in sorted([*model.named_parameters(), *model.named_buffers()])
    }


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("kind", ["tiny_model", "tiny_experts"])
def test_it_is_the_model_that_transformers_loads(request, kind, rank, device, capsys):
    pretrained = Pretrained.find(str(request.getfixturevalue(kind)))
    adapter = Lora(rank, targets=["q_proj", "v_proj"])
    torch.manual_seed(0)
    built = build(pretrained, torch.device(device), torch.bfloat16, adapter=adapter)
    built.read_weights()
    assert "reads the whole model" not in capsys.readouterr().err
    expected = pretrained.model(bf16=True)
    torch.manual_seed(0)
    if rank:
        lora.add(expected, adapter)
    assert_same(everything(built.model), everything(expected))
    assert built.model.generation_config.top_k == 1


class Shards(raykeep.KeptActor):
    transient = ("built",)

    def __init__(self, pretrained):
        self.read, read_run = 0, weight_files._read_run

        def counted(stored, start, into, buffer):
            self.read += len(into)
            read_run(stored, start, into, buffer)

        weight_files._read_run = counted
        self.built = build(pretrained, CPU, torch.float32)
        self.built.read_weights()

    @raykeep.readonly
    def weights(self):
        named = self.built.model.named_parameters()
        return self.read, {name: sharding.whole(each.detach()) for name, each in named}


@pytest.mark.long
def test_each_rank_reads_only_its_own_shards(cluster, tiny_experts, run_dir):
    pretrained = Pretrained.find(str(tiny_experts))
    with raykeep.start(run_dir):
        (first, whole), (second, _) = ray.get(Shards.group(2, pretrained).weights.remote())
    assert_same(
        whole, {name: each.detach() for name, each in pretrained.model().named_parameters()}
    )
    assert first + second == sum(each.numel() for each in whole.values())


def test_files_that_do_not_match_are_left_to_transformers_and_cut_ones_are_named(tmp_path, capsys):
    folder = write_tiny_model(tmp_path)
    data = (path := folder / "model.safetensors").read_bytes()
    path.write_bytes(data[:-100])
    with pytest.raises(raykeep.RaykeepError, match=r"model\.safetensors cannot be loaded"):
        build(Pretrained.find(str(folder)), CPU, torch.float32).read_weights()
    stored = safetensors.torch.load(data)
    stored["lm_head.weight"] = (
        stored["model.embed_tokens.weight"] + 1
    )  # though the config ties them
    safetensors.torch.save_file(stored, path, {"format": "pt"})
    built = build(pretrained := Pretrained.find(str(folder)), CPU, torch.float32)
    built.read_weights()
    assert_same(everything(built.model), everything(pretrained.model()))
    assert "reads the whole model" in capsys.readouterr().err


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.long
def test_exports_and_updates_have_the_names_of_save_pretrained(
    cluster, tiny_experts, tmp_path, run_dir, ranks
):
    settings = *tiny_overrides(tiny_experts), f"policy.ranks={ranks}", "training.kl_weight=0"
    settings += "steps=2", f"run_dir={run_dir}", "training.weight_decay=0.1"
    train_here("grpo", *settings)
    AutoModelForCausalLM.from_pretrained(run_dir / "model").save_pretrained(tmp_path / "saved")
    expected = tensors_in(tmp_path / "saved")
    assert list(expected) == list(before := tensors_in(tiny_experts))
    assert not expected[name := "model.layers.1.block_sparse_moe.experts.2.w3.weight"].equal(
        before[name]
    )
    assert_same(tensors_in(run_dir / "model"), expected)

    assert cli("export", run_dir, tmp_path / "out").returncode == 0
    assert_same(tensors_in(tmp_path / "out"), expected)

    update = Update.for_model(read_config("grpo", settings), Pretrained.find(str(tiny_experts)))
    vars(update)["version"] = raykeep.Version("policy.1", str(run_dir / "versions"), 1 << 22)
    assert_same(dict(sorted(update.weights())), expected)


def test_a_role_takes_only_the_gpu_that_ray_gave_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert process.own_device("policy", []) == CPU
    assert process.own_device("policy", [6]) == torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(raykeep.RaykeepError, match=r"policy holds a GPU that torch .* cannot use"):
        process.own_device("policy", [6])


def test_a_librarys_error_that_begins_with_a_blank_line_still_gives_its_reason(
    tmp_path, monkeypatch
):
    def refuse(*_, **__):
        raise ImportError("\nThis tokenizer needs the SentencePiece library.\nInstall it.")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", refuse)
    with pytest.raises(raykeep.RaykeepError, match=r"loaded: This tokenizer needs .* library\.$"):
        Pretrained("mine", tmp_path).tokenizer()


def test_only_attentions_backward_runs_in_strict_mode(device):
    values, seen = torch.randn(2, 4, 512, 64, device=device, requires_grad=True), {}
    attended = torch.nn.functional.scaled_dot_product_attention(*[inner := values * 2] * 3)
    loss = attended.square().sum()

    def note(name):
        return lambda *_: seen.update({name: torch.is_deterministic_algorithms_warn_only_enabled()})

    loss.grad_fn.register_prehook(note("before"))
    attended.grad_fn.register_hook(note("attention"))
    inner.grad_fn.register_prehook(note("after"))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        process.backward(loss)
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == {"before": True, "attention": False, "after": True}
