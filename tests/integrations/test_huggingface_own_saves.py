"""The Trainer's staged saves are its own files, made without the model in memory, and whole."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from raykeep.integrations import patching
from tests.support import own_saves, trainer_on_cpu

SIZE = 4 * own_saves.WEIGHTS


@pytest.mark.transformers
@pytest.mark.parametrize(
    "cases",
    [
        "fsdp1:flat fsdp1 fsdp1:lora fsdp2 fsdp2:lora fsdp2:apart",
        "zero2 zero3 zero3:lora",
        "ddp:best ddp:only ddp:cut ddp:custom",
    ],
)
def test_the_files_are_those_of_a_plain_run(tmp_path, cases):
    own_saves.write_model(tmp_path / "base")
    module = "tests.integrations.test_huggingface_own_saves"
    own_saves.on_two_ranks(module, tmp_path, *cases.split())


def trainer_for(case, base, output):
    """A case is a layout, and after a colon what else is special."""
    layout, _, special = case.partition(":")
    more = {"use_orig_params": False} if special == "flat" else {}
    settings = trainer_on_cpu.arguments(layout, **more)
    import peft
    import torch
    import transformers

    if special == "best":
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    args = transformers.TrainingArguments(
        str(output),
        max_steps=2,
        save_steps=1,
        save_only_model=special == "only",
        per_device_train_batch_size=1,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if special == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["up_proj"]))
    rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4) + n) for n in range(4)]
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows,
        data_collator=transformers.default_data_collator,
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    trainer.log = lambda *_, **__: None  # which would put times in the state
    if special == "apart":
        trainer.is_local_process_zero = lambda: True
    if special == "custom":
        trainer._save_checkpoint = lambda *_, **__: save_in_its_own_way(trainer)
    return trainer


def save_in_its_own_way(trainer):
    folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    trainer.save_model(str(folder))
    if trainer.args.should_save:
        (folder / "more.txt").write_text("its own")


def train(trainer, **options):
    """Return the most that memory has grown in a save."""
    growths = []

    def measured(original, *args, **kwargs):
        with own_saves.memory_growth() as growth:
            original(*args, **kwargs)
        growths.append(growth[0])

    patching.wrap(trainer, "_save_checkpoint", measured)
    trainer.train(**options)
    measured(trainer.save_model)
    trainer.accelerator.wait_for_everyone()
    return max(growths)


def cut_short(trainer):
    """End a training in its second checkpoint, when the weights are written."""

    def fail(original, folder):
        if trainer.state.global_step == 2:
            raise InterruptedError
        original(folder)

    patching.wrap(trainer, "_save_scaler", fail)
    with pytest.raises(InterruptedError):
        trainer.train()
    trainer.accelerator.wait_for_everyone()
    assert [each.name for each in Path(trainer.args.output_dir).glob("[!_]*")] == ["checkpoint-1"]


def compare(case, folder):
    from raykeep.integrations.huggingface.own_saves import stage_saves

    rank, is_apart = int(os.environ["RANK"]), case.endswith("apart")
    place = folder / (f"node-{rank}" if is_apart else "shared")
    is_the_keeper, growth = is_apart or rank == 0, {}

    def made(is_staged):
        trainer = trainer_for(case, folder / "base", place / "output")
        if is_staged:
            stage_saves(trainer, own_saves.BUDGET)
        return trainer

    def put_away(trainer, name):
        if is_the_keeper:
            (place / "output").rename(place / name)
        trainer.accelerator.wait_for_everyone()

    for way in ("own", "staged"):
        if way == "staged" and case.endswith("cut"):
            cut_short(made(True))
        growth[way] = train(trainer := made(way == "staged"))
        put_away(trainer, way)
    print(case, "rank", rank, "grew by", growth)
    assert growth["staged"] < 0.5 * SIZE
    if rank == 0 and case in ("fsdp1", "fsdp2", "zero2", "zero3"):
        assert growth["own"] > 0.8 * SIZE
    if is_the_keeper:
        own_saves.assert_same_files(place / "staged", place / "own")
    if case in ("fsdp1", "fsdp2"):
        train(trainer := made(False), resume_from_checkpoint=str(place / "staged" / "checkpoint-1"))
        weights = (place / way / "model.safetensors" for way in ("output", "own"))
        own_saves.assert_same(*map(own_saves.as_read, weights))
    trainer.accelerator.wait_for_everyone()
    if is_the_keeper:
        shutil.rmtree(place)
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    for each in sys.argv[2:]:
        compare(each, Path(sys.argv[1]))
