"""An export of a peft model, a wrapped one or one with its own code is that model, or it fails."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from raykeep import checkpoint
from raykeep.checkpoint import CheckpointError
from raykeep.cli.main import main
from tests.support.exports import command, contents, logits, opened, trained, with_lora

pytestmark = pytest.mark.fit

VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"q_proj": 3}, "alpha_pattern": {"down_proj": 11}},
    "modules_to_save": {"modules_to_save": ["norm"]},
    "all-linear": {"target_modules": "all-linear"},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_computes_what_the_model_did(tiny_model, tmp_path, variant):
    model = trained(with_lora(tiny_model, **VARIANTS[variant]))
    checkpoint.export(model, tmp_path / "live")
    checkpoint.save({"model": model}, tmp_path / "saved")
    command("export", tmp_path / "saved", tmp_path / "stored", "--base", tiny_model)
    command("export", tmp_path / "saved", tmp_path / "merged", "--base", tiny_model, "--merge")
    for name in ("live", "stored", "merged"):
        torch.testing.assert_close(logits(opened(tmp_path / name)), logits(model))
        command("verify", tmp_path / name)
    stored = load_file(tmp_path / "live/adapter_model.safetensors")
    assert stored.keys() == peft.get_peft_model_state_dict(model).keys()


@pytest.mark.parametrize("options", [{"bias": "all"}, {"target_modules": ["wpe", "c_attn"]}])
def test_so_does_one_with_the_bases_biases_or_on_an_embedding(tmp_path, options):
    config = transformers.GPT2Config(vocab_size=13, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    model = trained(with_lora(tmp_path / "base", **{"target_modules": ["c_attn"]} | options))
    checkpoint.export(model, tmp_path / "out")
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))


def test_an_adapter_is_found_however_it_is_held(tiny_model, tmp_path):
    model = trained(with_lora(tiny_model))
    added = AutoModelForCausalLM.from_pretrained(tiny_model)
    added.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]), "mine")
    ia3 = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(tiny_model), peft.IA3Config(task_type="CAUSAL_LM")
    )
    compiled = torch.compile(model, backend="eager")
    for given, same in [
        (compiled, model),
        (model.get_base_model(), model),
        (added,) * 2,
        (ia3,) * 2,
    ]:
        expected = logits(trained(same))
        checkpoint.export(given, tmp_path / "out")
        torch.testing.assert_close(logits(opened(tmp_path / "out")), expected)
    expected = logits(model)
    checkpoint.export(model.merge_and_unload(), tmp_path / "out")
    torch.testing.assert_close(logits(opened(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"init_lora_weights": "pissa"}, id, "has changed its base"),
        ({}, lambda m: m.base_model.model.model.norm.requires_grad_(), "norm.weight is trained"),
        ({}, lambda m: m.add_adapter("other", m.peft_config["default"]), "default, other"),
        ({}, lambda m: m.resize_token_embeddings(20, mean_resizing=False), "has been resized"),
    ],
)
def test_an_adapter_that_is_not_the_whole_change_is_refused(
    tiny_model, tmp_path, options, change, message
):
    change(model := with_lora(tiny_model, **options))
    with pytest.raises(CheckpointError, match=message):
        checkpoint.export(model, out := tmp_path / "out")
    checkpoint.save({"model": model}, tmp_path / "saved")
    assert message in command("export", tmp_path / "saved", out, "--base", tiny_model, code=1)
    assert not out.exists()


def test_a_merge_into_a_tied_weight_is_right_or_refused(tiny_model, tmp_path, capsys):
    model = trained(with_lora(tiny_model, target_modules=["lm_head"]))
    checkpoint.save({"model": model}, tmp_path / "saved")
    words = "export", tmp_path / "saved", tmp_path / "out", "--base", tiny_model, "--merge"
    if main([*map(str, words)]):  # which depends on the release of peft
        assert "tied weights" in capsys.readouterr().err
    else:
        torch.testing.assert_close(logits(opened(tmp_path / "out")), logits(model))


def test_a_state_dict_gives_plain_lora_alone_and_needs_its_alpha(tiny_model, tmp_path):
    model, words = trained(with_lora(tiny_model)), ("export", tmp_path / "saved", tmp_path / "out")
    words += "--base", tiny_model
    checkpoint.save({"model": model.state_dict()}, tmp_path / "saved")
    assert "--lora-alpha" in command(*words, code=1)
    command(*words, "--lora-alpha", 5)
    assert torch.equal(logits(opened(tmp_path / "out")), logits(model))
    checkpoint.save({"model": model}, tmp_path / "saved")
    assert "with the alpha 5" in command(*words, "--lora-alpha", 4, code=1)
    for variant in ("dora", "patterns", "modules_to_save"):
        state = with_lora(tiny_model, **VARIANTS[variant]).state_dict()
        checkpoint.save({"model": state}, tmp_path / "saved")
        assert "no plain LoRA" in command(*words, "--lora-alpha", 5, code=1)


class WithAValueHead(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.pretrained, self.head, self.config = model, torch.nn.Linear(32, 1), model.config


def with_a_parametrized_weight(model):
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    return model


def with_its_own_adapter(model):
    model.model.layers[0].mlp.up_proj.change = torch.nn.Parameter(torch.ones(64, 32))
    return model


def with_fewer_layers(model):
    del model.model.layers[1]
    return model


@pytest.mark.parametrize(
    "change", [WithAValueHead, with_a_parametrized_weight, with_its_own_adapter, with_fewer_layers]
)
def test_weights_that_would_not_load_are_refused(tiny_model, tmp_path, change):
    model, out = change(AutoModelForCausalLM.from_pretrained(tiny_model)), tmp_path / "out"
    with pytest.raises(CheckpointError, match="would not load as a LlamaForCausalLM"):
        checkpoint.export(model, out)
    checkpoint.save({"model": model}, tmp_path / "saved")
    said = command("export", tmp_path / "saved", out, "--base", tiny_model, code=1)
    assert "would not load as a LlamaForCausalLM" in said
    assert not out.exists()


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, with_lora])
def test_a_key_reaches_the_model_inside_a_wrapper(tiny_model, tmp_path, load):
    actor = torch.nn.ModuleDict({"model": trained(load(tiny_model))})
    checkpoint.save({"actor": actor}, tmp_path / "saved")
    words = "export", tmp_path / "saved", tmp_path / "out", "--base", tiny_model
    command(*words, code=1)
    command(*words, "--key", "actor.model")
    assert torch.equal(logits(opened(tmp_path / "out")), logits(actor.model))


def test_a_critic_of_the_users_own_class_is_exported(tiny_model, tmp_path):
    class Critic(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model, self.value = transformers.LlamaModel(config), torch.nn.Linear(32, 1)
            self.post_init()

    checkpoint.export(critic := trained(Critic.from_pretrained(tiny_model)), tmp_path / "out")
    loaded = Critic.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), critic.state_dict())


CODE = {
    "scale.py": "SCALE = 3\n",
    "modeling_own.py": """
import os
from transformers import LlamaConfig, LlamaForCausalLM
from .scale import SCALE

assert "RUN_NO_CODE" not in os.environ

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        result.logits *= SCALE
        return result
""",
    "tokenization_own.py": """
from transformers import PreTrainedTokenizerFast

class OwnTokenizerFast(PreTrainedTokenizerFast):
    WORDS = "words.txt"
""",
    "words.txt": "What\n",
}


def test_a_models_own_code_goes_with_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", f"{tmp_path}/code")
    monkeypatch.syspath_prepend(tmp_path / "code")
    base = shutil.copytree(tiny_model, tmp_path / "own_base")
    for name, text in CODE.items():
        (base / name).write_text(text)
    classes = {"AutoConfig": "OwnConfig", "AutoModelForCausalLM": "OwnForCausalLM"}
    for name, more in {
        "config.json": {
            "model_type": "own",
            "auto_map": {auto: f"modeling_own.{own}" for auto, own in classes.items()},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "OwnTokenizerFast",
            "auto_map": {"AutoTokenizer": [None, "tokenization_own.OwnTokenizerFast"]},
        },
    }.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | more))
    model = trained(opened(base, trust_remote_code=True))
    tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=True)
    checkpoint.save({"model": model, "wrapped": WithAValueHead(model)}, tmp_path / "saved")
    with monkeypatch.context() as patched:
        patched.setenv("RUN_NO_CODE", "1")
        words = "export", tmp_path / "saved", tmp_path / "stored", "--base", base
        assert "the base has model." in command(*words, "--key", "wrapped", code=1)
        command(*words)
    assert (tmp_path / "stored/words.txt").exists()
    shutil.rmtree(base)
    checkpoint.export(model, tmp_path / "live", tokenizer)
    for out in (tmp_path / "live", tmp_path / "stored"):
        assert torch.equal(logits(opened(out, trust_remote_code=True)), logits(model))
        loaded = AutoTokenizer.from_pretrained(out, trust_remote_code=True)
        assert type(loaded).__name__ == "OwnTokenizerFast"


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, with_lora])
def test_the_base_is_never_replaced(tiny_model, tmp_path, load):
    checkpoint.export(opened(tiny_model), base := tmp_path / "base")
    (link := tmp_path / "link").symlink_to(base)
    (links := tmp_path / "links").mkdir()
    for path in base.iterdir():
        (links / path.name).symlink_to(path)
    before = contents(base)
    for origin, out in [(base, base), (link, base), (base, link), (links, base)]:
        with pytest.raises(CheckpointError, match="never replaces"):
            checkpoint.export(model := trained(load(origin)), out)
        for state, named in [(model, tiny_model), (opened(tiny_model), origin)]:
            checkpoint.save({"model": state}, tmp_path / "saved")
            said = command("export", tmp_path / "saved", out, "--base", named, code=1)
            assert "never replaces" in said
    assert contents(base) == before


def test_nothing_that_the_user_saved_is_replaced(tiny_model, tmp_path):
    model, adapter = opened(tiny_model), with_lora(tiny_model)
    adapter.save_pretrained(tmp_path / "adapter")
    checkpoint.export(adapter, tmp_path / "noted")
    (tmp_path / "noted/notes.txt").touch()
    checkpoint.export(model, tmp_path / "saved-over")
    trained(model).save_pretrained(tmp_path / "saved-over")
    before = contents(tmp_path)
    for out in tmp_path.iterdir():
        with pytest.raises(CheckpointError, match="which no export wrote"):
            checkpoint.export(adapter, out)
    assert contents(tmp_path) == before
