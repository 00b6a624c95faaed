"""Each way to spread a model over ranks is exported, live and from an actor's checkpoint."""

import importlib.util
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from raykeep.checkpoint.manifest import read_manifest
from tests.support.exports import command, logits, opened
from tests.support.runs import ROOT, run_python
from tests.support.sharded_exports import build


def assert_each_is_exported(base, folder, ranks, layouts):
    script = "-m", "tests.support.sharded_exports", base, folder, str(ranks), *layouts
    run_python(folder, *script, env={"OMP_NUM_THREADS": "1"}, cwd=ROOT)
    for layout in layouts:
        home, expected = folder / layout, build(base, layout).eval()
        before, gathered = logits(expected), load_file(home / "gathered.safetensors")
        if "lora" in layout:  # whose frozen weights DeepSpeed has rounded
            gathered = {n: e for n, e in gathered.items() if "lora_" in n or "to_save" in n}
        assert not expected.load_state_dict(gathered, strict=False).unexpected_keys
        assert not torch.allclose(logits(expected), before, atol=0.01)
        for key in ("model", "inner"):
            command("export", home / "saved", home / key, "--base", base, "--key", key)
        for name in ("live", "model", "inner"):
            model = opened(home / name, torch_dtype=torch.float32)
            assert torch.equal(logits(model), logits(expected)), (layout, name)


def rewrite(part, change):
    manifest = read_manifest(part)
    (part / "manifest.json").write_bytes(replace(manifest, layout=change(manifest.layout)).encode())


def test_fsdp_and_ddp(tiny_model, tmp_path):
    layouts = "fsdp1", "fsdp1-orig", "fsdp1-whole", "fsdp1-lora", "fsdp1-orig-lora", "fsdp2-lora"
    assert_each_is_exported(tiny_model, tmp_path, 3, (*layouts, "ddp", "ddp-lora"))
    for layout in layouts[:5]:
        assert "outermost wrapper" in (tmp_path / layout / "refusal").read_text()

    saved = tmp_path / "fsdp1/saved"
    words = "export", saved, tmp_path / "out", "--base", tiny_model
    rewrite(saved / "rank-00001", lambda layout: layout | {"shards": []})
    assert "do not fill" in command(*words, code=1)
    rewrite(saved / "rank-00000", lambda old: {k: v for k, v in old.items() if k != "shards"})
    assert "an earlier raykeep wrote" in command(*words, code=1)


@pytest.mark.trainer
@pytest.mark.deepspeed
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero(tiny_model, tmp_path):
    layouts = "zero1", "zero2", "zero3", "zero2-lora", "zero3-lora"
    assert_each_is_exported(tiny_model, tmp_path, 2, layouts)
