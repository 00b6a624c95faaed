"""verl's own loggers continue one tracked run, with the trackers' real clients and no job."""

import importlib.util
import json
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import wandb

from raykeep.integrations.verl.tracking import continue_in
from tests.integrations.test_trackers import in_wandb, on_the_board

if not importlib.util.find_spec("verl"):
    pytest.skip("needs verl", allow_module_level=True)
for absent in ("trl", "deepspeed"):  # verl would import them, and fails on today's TRL
    sys.modules.setdefault(absent, None)

from verl.utils.tracking import Tracking  # noqa: E402

pytestmark = [pytest.mark.trainer, pytest.mark.verl]
# The steps of each launch: a stop, a rollback, and a death while its steps are done again.
LAUNCHES = (1, 2), (3, 4), (3,), (4, 5)
FIRST, REDONE = [(1, 0), (2, 0), (3, 1), (4, 1), (5, 3)], [(3, 2), (4, 3)]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": tmp_path}
    settings |= {f"WANDB_{name}_DIR": tmp_path for name in ("CACHE", "CONFIG", "DATA")}
    settings |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "TENSORBOARD_DIR": tmp_path / "board"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    wandb.teardown()  # or it would keep the settings that it has read before


@contextmanager
def launch(folder, backend, **config):
    folder.mkdir(exist_ok=True)
    with patch.object(Tracking, "__init__", Tracking.__init__):
        continue_in(folder)
        tracking = Tracking("project", "experiment", [backend], {"trainer": config})
    yield tracking
    tracking.finish()
    if backend == "wandb":
        wandb.teardown()


def log_each_launch(folder, backend):
    for number, steps in enumerate(LAUNCHES):
        with launch(folder, backend, launch=number) as tracking:
            for step in steps:
                tracking.log({"loss": number}, step)


def test_wandb_has_one_run_with_each_step_once(tmp_path, capsys):
    log_each_launch(tmp_path / "run", "wandb")
    name, curves, _ = in_wandb(tmp_path)
    assert (curves["loss"], curves["redone-1/loss"]) == (FIRST, REDONE)
    assert [path.stem for path in tmp_path.rglob("*.wandb")] == [f"run-{name}"] * len(LAUNCHES)
    assert capsys.readouterr().err.count("wandb cannot replace the steps 3 to 4") == 1


def test_wandbs_tables_stay_with_their_step(tmp_path):
    with launch(tmp_path / "run", "wandb") as tracking:
        wandb.log({"before": 1}, step=2)
        tracking.log({"loss": 1}, 2)
        wandb.log({"after": 1}, step=2)
        tracking.log({"loss": 2}, 3)
    curves = in_wandb(tmp_path)[1]
    assert (curves["_step"], curves["before"], curves["after"]) == (
        [(2, 2), (3, 3)],
        [(2, 1)],
        [(3, 1)],
    )


def test_wandbs_run_is_the_folders_unless_the_user_names_one(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text(json.dumps({"id": "ours"}))
    with launch(tmp_path / "run", "wandb") as tracking:
        assert tracking.logger["wandb"].run.id == "ours"
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    with launch(tmp_path / "run", "wandb") as tracking:
        assert tracking.logger["wandb"].run.id == "theirs"


def in_mlflow(key):
    """Each run's values of a metric, oldest run first."""
    from mlflow import MlflowClient

    client = MlflowClient()
    home = client.get_experiment_by_name("project").experiment_id
    runs = client.search_runs([home], order_by=["start_time"])
    histories = (client.get_metric_history(run.info.run_id, key) for run in runs)
    return runs, [sorted((each.step, each.value) for each in some) for some in histories]


def test_mlflow_has_one_run_though_its_parameters_change(tmp_path, monkeypatch):
    log_each_launch(tmp_path / "run", "mlflow")
    (run,), losses = in_mlflow("loss")
    assert (losses, in_mlflow("redone-1/loss")[1]) == ([FIRST], [REDONE])
    now = run.data.tags["raykeep.now.trainer/launch"]
    assert (run.data.params["trainer/launch"], now) == ("0", "3")

    with launch(tmp_path / "fork", "mlflow") as tracking:
        tracking.log({"loss": 7}, 3)
    monkeypatch.setenv("MLFLOW_RUN_ID", run.info.run_id)
    with launch(tmp_path / "named", "mlflow", launch=4) as tracking:
        tracking.log({"loss": 8}, 6)
    assert in_mlflow("loss")[1] == [[*FIRST, (6, 8)], [(3, 7)]]


def test_tensorboard_replaces_steps_and_a_fork_has_its_own_folder(tmp_path):
    log_each_launch(tmp_path / "run", "tensorboard")
    with launch(tmp_path / "fork", "tensorboard") as tracking:
        tracking.log({"loss": 7}, 3)
    assert on_the_board(tmp_path / "board", "loss") == [(1, 0), (2, 0), (3, 2), (4, 3), (5, 3)]
    (forked,) = tmp_path.glob("board-*")
    assert on_the_board(forked, "loss") == [(3, 7)]
