"""What doctor, drill, `status` and the trackers say of a real TRL job on two ranks."""

import json
import sys

import psutil
import pytest

from raykeep.panel.figures import Figures, ViewOptions
from raykeep.store.folder import RunFolder
from tests.integrations.test_huggingface_tracking import (
    mlflow,  # noqa: F401
    mlflows_runs,
    of_mlflow,
    on_the_board,
)
from tests.integrations.test_trackers import in_wandb
from tests.support.faults import wait_for
from tests.support.runs import Job, cli, metrics, status
from tests.support.trainer_job import SCRIPT, TrainerJob, torchrun

# ruff: noqa: F811
pytestmark = [pytest.mark.slow, pytest.mark.transformers, pytest.mark.timeout(900)]
TRACKED = json.dumps({"report_to": ["wandb", "mlflow", "tensorboard"], "max_steps": 6})
OWN_OPTIMIZER = """
import torch, transformers
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
args = transformers.TrainingArguments("out", use_cpu=True, auto_find_batch_size=True)
transformers.Trainer(model, args, train_dataset=[{}], optimizers=(optimizer, None)).train()
"""


def raykeep(job, *words):
    variables = (f"{k}={v}" for k, v in (job._variables | {"OUT": "out"}).items())
    command = *variables, f"ON_CPU_MARKS={job.marks}", sys.executable, "-m", "raykeep", *words
    return Job(job.folder, *command, "--", *job.command, python="env", cwd=job.folder)


def test_doctor_names_the_level_and_leaves_nothing(tmp_path, mlflow):
    job = TrainerJob(tmp_path, torchrun(SCRIPT, "ddp", TRACKED))
    with raykeep(job, "doctor") as doctor:
        assert "level Steps" in doctor.finish().stdout
    commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    assert [each for each in commands if job.command[4] in each] == []  # its port
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert (job.updates, written, [*tmp_path.glob("wandb"), *tmp_path.glob("mlruns")]) == (
        0,
        [],
        [],
    )


def test_doctor_looks_past_an_optimizer_and_names_a_lower_level(tmp_path):
    job = TrainerJob(tmp_path, [sys.executable, "-c", OWN_OPTIMIZER])
    with raykeep(job, "doctor") as doctor:
        assert "level Checkpoints" in (text := doctor.finish().stdout)
    assert "not Steps, as auto_find_batch_size" in text


def test_a_drill_is_refused_in_one_line(tmp_path):
    job = TrainerJob(tmp_path, torchrun(SCRIPT, "ddp", "{}"))
    with raykeep(job, "drill") as drill:
        (line,) = drill.finish(1).stderr.splitlines()
    assert ("a drill needs the level Actors" in line, job.updates) == (True, 0)


def test_a_kill_in_a_save_leaves_each_step_once_everywhere(tmp_path, mlflow):
    job = TrainerJob(tmp_path, torchrun(SCRIPT, "ddp", TRACKED))
    with job.launched(kill=["own-save:1"], hold=["update:7"]) as launched:
        held = job.held("update:7")
        wait_for(lambda: status(job.run_dir)["trainings"][0]["saved"] == 5, "the heartbeat")
        text = cli("status", job.run_dir).stdout
        view = Figures(RunFolder(job.run_dir)).view(ViewOptions())
        cli("panel", job.run_dir, "--html", tmp_path / "panel.html")
        held.unlink()
        launched.finish()
    for words in "running, 5 of 6 steps", "go on from the end of step 5", "the fast tier holds":
        assert words in text
    assert (view["step"], view["steps"], view["phase"], view["recovering"]) == (5, 6, None, False)
    assert (view["metric"], view["seconds_lost"] > 0) == ("reward", True)
    rewards = [(row["global_step"], pytest.approx(row["reward"])) for row in metrics(job.run_dir)]
    assert [step for step, _ in rewards] == [1, 2, 3, 4, 5, 6]
    (board,), (run,) = (tmp_path / "out/runs").iterdir(), mlflows_runs(mlflow)
    assert (on_the_board(board, "train/reward"), of_mlflow(mlflow, run, "reward")) == (rewards,) * 2
    assert in_wandb(tmp_path, "train/global_step")[1]["train/reward"] == rewards
    (tmp_path / "status.txt").write_text(text)
