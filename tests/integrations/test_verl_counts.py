"""Real verl jobs keep one count of steps through a move from verl, a NaN and its rollback."""

import importlib.util

import pytest
import torch

from tests.support.faults import Faults
from tests.support.runs import metrics, run_python, status
from tests.support.verl_job import environment, overrides, write_task

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.verl,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]
REWARD = "reward.custom_reward_function"
GUARD = "divergence.patience=1", "divergence.rollbacks=1"


def train(folder, name, *more, **options):
    """Returns the rows of the data that each step's weights have answered."""
    faults = Faults(folder / f"{name}-faults")
    words = [*overrides(folder, strategy="fsdp", **options), *more, "snapshots.every=1"]
    words += [f"{REWARD}.path=pkg://tests.support.verl_own_trainer"]
    env = environment(faults, "verl_repeat", "verl_own_trainer")
    run_python(folder, "-m", "raykeep", "verl", "--dir", name, *words, env=env, cwd=folder)
    answered = {}
    for step, row in map(str.split, (faults.folder / "rewarded").read_text().splitlines()):
        answered.setdefault(int(step), []).append(int(row))
    return answered


def batch(step, workers=0):
    """The rows that verl's loader gives for a step."""
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import RandomSampler

    sampler = RandomSampler(range(17), generator=torch.Generator().manual_seed(1))
    loader = StatefulDataLoader(
        range(17), batch_size=4, drop_last=True, sampler=sampler, num_workers=workers
    )
    return [set(rows.tolist()) for _ in range(2) for rows in loader][step - 1]


def outline(run_dir):
    return [(row["step"] + 1, row.get("training/global_step")) for row in metrics(run_dir)]


def test_the_legacy_trainer_skips_a_nan_across_an_epochs_end(tmp_path):
    write_task(tmp_path)
    more = f"+{REWARD}.reward_kwargs.nan_after=4", "data.dataloader_num_workers=1"
    answered = train(tmp_path, "run", *GUARD, *more, "trainer.test_freq=2", steps=6)
    assert outline(tmp_path / "run") == [(1, 1), (2, 2), (3, 3), (4, None), (5, None), (6, 6)]
    assert set(answered[3][-16:]) == batch(6, workers=1)
    assert "actor/grad_norm" in status(tmp_path / "run")["rollbacks"][0]["reason"]


def test_a_projects_v1_trainer_moves_from_verl_and_skips_a_nan(tmp_path):
    write_task(tmp_path)
    saving = "trainer.save_freq=9", "trainer.default_local_dir=saves"
    train(tmp_path, "origin", *saving, steps=2, v1=True)
    more = "trainer.val_before_train=True", "trainer.test_freq=9", "trainer.logger=[tensorboard]"
    nan = f"+{REWARD}.reward_kwargs.nan_after=4"
    answered = train(tmp_path, "run", *saving, *more, *GUARD, nan, steps=6, v1=True)

    rows, shown = metrics(tmp_path / "run"), status(tmp_path / "run")
    assert outline(tmp_path / "run") == [(3, 3), (4, None), (5, None), (6, 6)]
    assert set(answered[3][-16:]) == batch(6)
    assert (rows[0]["begun"], rows[-1]["begun"]) == (123, 1236)
    assert (tmp_path / "saves/global_step_6/own").read_text() == "1 2 3 6"
    assert (shown["state"], shown["step"], shown["steps"]) == ("finished", 6, 6)
    assert [(each["step"], each["from_step"]) for each in shown["rollbacks"]] == [(3, 5)]
    key = "val-core/sums/acc/mean@1"
    assert (f"initial/{key}" in rows[0], shown["summary"]) == (True, {key: rows[-1][key]})
