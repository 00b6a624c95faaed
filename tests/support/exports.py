"""Runs `raykeep export` in this process, and loads what it has written as a user would."""

import pickle
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

import peft
import torch
from transformers import AutoModelForCausalLM

from raykeep.cli.main import main

TOKENS = torch.tensor([[2, 3, 7, 4]])


def command(*arguments, code=0):
    """Returns what it has printed. It may not unpickle."""
    with ExitStack() as stack, redirect_stdout(said := StringIO()), redirect_stderr(said):
        for module, name in ((pickle, "loads"), (pickle, "load"), (torch, "load")):
            stack.enter_context(patch.object(module, name, side_effect=SystemExit("it unpickled")))
        found = main([*map(str, arguments)])
    assert found == code, said.getvalue()
    return said.getvalue()


def trained(model):
    """Moves each weight that training would."""
    with torch.no_grad():
        for each in (each for each in model.parameters() if each.requires_grad):
            each += 0.1 * torch.randn_like(each)
    return model.eval()


def with_lora(base, **options):
    settings = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"]} | options
    model = AutoModelForCausalLM.from_pretrained(base)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def opened(folder, **options):
    """With peft if it is an adapter. No weight of a model may be missing or left over."""
    if (folder / "adapter_config.json").exists():
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        return peft.PeftModel.from_pretrained(opened(type(folder)(base), **options), folder)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
