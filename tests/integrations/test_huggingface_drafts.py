"""Staging a Trainer's checkpoints loses nothing that other code writes or keeps beside them."""

import errno
import functools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from raykeep.integrations import patching
from raykeep.integrations.huggingface import own_saves

pytestmark = [pytest.mark.slow, pytest.mark.transformers]
WHOLE = {"model.safetensors", "optimizer.pt", "trainer_state.json"}


@pytest.fixture(autouse=True)
def unpatched(monkeypatch):
    """Undo each test's patch of the class."""
    original = transformers.Trainer._save_checkpoint
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", original)
    monkeypatch.setattr(own_saves, "_stage_checkpoints", own_saves._stage_checkpoints.__wrapped__)


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def trainer_in(folder, kind=transformers.Trainer):
    settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
    args = transformers.TrainingArguments(str(folder), **settings)
    return kind(Model(1, 1), args, train_dataset=[{"x": torch.ones(1)}])


def train(trainer):
    """Return the names of the folders that the optimizer was saved to."""
    names = []

    def note(original, folder):
        names.append(Path(folder).name)
        original(folder)

    patching.wrap(trainer, "_save_optimizer_and_scheduler", note)
    own_saves.stage_saves(trainer)
    trainer.train()
    return names


def test_a_draft_has_a_name_that_is_not_uploaded_and_only_drafts_are_removed(tmp_path):
    killed, mine = "_checkpoint-7.raykeep-draft", "_checkpoint-7.raykeep-draft_ema"
    for name in (killed, f"_{killed}.raykeep-draft-0", mine):
        (tmp_path / name).mkdir()
    assert [name[0] for name in train(trainer_in(tmp_path))] == ["_", "_"]
    assert sorted(os.listdir(tmp_path)) == [mine, "checkpoint-1", "checkpoint-2"]
    assert set(os.listdir(tmp_path / "checkpoint-1")) >= WHOLE


def test_a_replacement_on_the_class_keeps_its_weights(tmp_path):
    @functools.wraps(transformers.Trainer._save_checkpoint)
    def save(self, *_, **__):
        self.save_model(folder := tmp_path / f"checkpoint-{self.state.global_step}")
        assert (folder / "model.safetensors").exists()

    transformers.Trainer._save_checkpoint = save
    train(trainer_in(tmp_path))
    assert len([*tmp_path.glob("checkpoint-*/model.safetensors")]) == 2


@pytest.mark.parametrize("method", ["_save", "save_model", "_save_rng_state"])
def test_a_users_override_gets_the_real_folder(tmp_path, method):
    def save(self, folder, *args, **kwargs):
        getattr(transformers.Trainer, method)(self, folder, *args, **kwargs)
        Path(f"{folder}_ema").write_text(str(int(folder.split("-")[-1])))

    train(trainer_in(tmp_path, type("Mine", (transformers.Trainer,), {method: save})))
    assert [(tmp_path / f"checkpoint-{n}_ema").read_text() for n in (1, 2)] == ["1", "2"]
    assert set(os.listdir(tmp_path / "checkpoint-1")) >= WHOLE


def test_a_decoupled_engine_gets_the_real_folder(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.model.checkpoint_engine = SimpleNamespace(is_decoupled=lambda: True)
    assert train(trainer) == ["checkpoint-1", "checkpoint-2"]


def test_a_disk_without_rename_is_written_in_place(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, refuse)
    assert train(trainer_in(tmp_path)) == sorted(os.listdir(tmp_path))
    assert set(os.listdir(tmp_path / "checkpoint-1")) >= WHOLE
    assert capsys.readouterr().err.count("cannot rename a file") == 1


def test_predictions_that_a_save_takes_in_outlast_its_failure(tmp_path):
    trainer = trainer_in(tmp_path)

    def as_swift_saves(original, folder):
        original(folder)
        (tmp_path / "predict.jsonl").write_text(str(trainer.state.global_step))
        shutil.move(Path(folder).with_name("predict.jsonl"), Path(folder, "predict.jsonl"))
        if trainer.state.global_step == 2:
            raise InterruptedError

    patching.wrap(trainer, "_save", as_swift_saves)
    with pytest.raises(InterruptedError):
        train(trainer)
    assert (tmp_path / "checkpoint-1" / "predict.jsonl").read_text() == "1"
    assert (tmp_path / "predict.jsonl").read_text() == "2"
