"""The Trainer's own trackers continue one run, with their real clients and no server."""

import contextlib
import gc
import itertools
from dataclasses import replace

import pytest
import transformers
import wandb
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from raykeep.integrations.huggingface import tracker_runs
from raykeep.store import launching
from tests.integrations.test_huggingface_steps import builder, deaths, here, one_write, plain  # noqa: F401
from tests.integrations.test_trackers import in_wandb
from tests.support.launched_here import Died, Steps

# ruff: noqa: F811
pytestmark = [pytest.mark.slow, pytest.mark.transformers]
OFTEN = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 4}
numbers = itertools.count()


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": tmp_path}
    settings |= {f"WANDB_{name}_DIR": tmp_path for name in ("CACHE", "CONFIG", "DATA")}
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "WANDB_SILENT": "true"}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    wandb.teardown()  # or it would keep the settings that it has read before
    import mlflow

    return mlflow


@pytest.fixture
def process(here, mlflow):
    """Returns a context that stands for one start of the command."""

    @contextlib.contextmanager
    def start():
        gc.collect()  # as an earlier start's callback ends MLflow's active run when it is freed
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Died):
            now = replace(here.launch, attempt=here.launch.attempt + 1)
            patch.setenv(launching.VARIABLE, now.environment()[launching.VARIABLE])
            for name in ("start_run", "log_params", "log_param"):
                patch.setattr(mlflow, name, getattr(mlflow, name))
            patch.setattr(wandb, "init", wandb.init)
            patch.setattr(tracker_runs, "runs", tracker_runs.Runs())
            tracker_runs.runs.watch()
            dated = f"runs/Jan01_00-00-{next(numbers):02}_host"
            for module in (transformers.integrations.integration_utils, transformers.training_args):
                patch.setattr(module, "default_logdir", lambda: dated, raising=False)
            yield
        wandb.finish()
        wandb.teardown()
        mlflow.flush_async_logging()
        mlflow.end_run()

    return start


def through_losses(here, process, build, before=lambda: None):
    """A death after a step's log, one that goes back seven steps, and a finished job run again."""
    for number, steps in enumerate([Steps(("save", 4)), deaths(9), Steps(), Steps()]):
        if number == 2:
            here.lose_the_fast_tier()
        with process():
            before()
            here.start(build, steps).evaluate(metric_key_prefix="after")


def curve(calm, name):
    return [
        (row["step"], pytest.approx(row[name])) for row in calm.state.log_history if name in row
    ]


def of_mlflow(mlflow, run, name):
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted((each.step, each.value) for each in history)


def mlflows_runs(mlflow):
    return mlflow.search_runs(["0"], output_format="list", order_by=["start_time"])


def on_the_board(folder, name):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload().Tensors(name)
    return [(each.step, each.tensor_proto.float_val[0]) for each in events]


@pytest.mark.parametrize("is_the_scripts", [False, True])
def test_one_run_has_each_step_once(here, tmp_path, process, mlflow, one_write, is_the_scripts):
    def begin():
        wandb.init(name=f"at {next(numbers)}")
        mlflow.start_run(run_name="mine")
        mlflow.log_param("began", next(numbers))

    calm = plain(builder(tmp_path / "calm", **OFTEN))
    build = builder(tmp_path / "out", report_to=["wandb", "mlflow", "tensorboard"], **OFTEN)
    through_losses(here, process, build, begin if is_the_scripts else lambda: None)
    name, curves, _ = in_wandb(tmp_path, "train/global_step")
    assert {path.stem for path in tmp_path.rglob("*.wandb")} == {f"run-{name}"}
    (board,), (run, *_) = (tmp_path / "out/runs").iterdir(), mlflows_runs(mlflow)
    for key, shown in ("loss", "train/loss"), ("eval_loss", "eval/loss"):
        found = curves[shown], on_the_board(board, shown), of_mlflow(mlflow, run, key)
        assert found == (curve(calm, key),) * 3
    assert len(curves["train/after_loss"]) == len(on_the_board(board, "train/after_loss")) == 1
    assert [key for key in run.data.metrics if "redone" in key and "loss" in key] == []
    assert ("raykeep.now.began" in run.data.tags) == is_the_scripts
    assert sum("loss" in each.data.metrics for each in mlflows_runs(mlflow)) == 1


def test_mlflow_gets_what_died_in_its_buffer(here, tmp_path, process, mlflow, monkeypatch):
    calm = plain(builder(tmp_path / "calm", **OFTEN))
    build, log = builder(tmp_path / "out", report_to=["mlflow"], **OFTEN), mlflow.log_metrics
    with process(), monkeypatch.context() as patch:
        patch.setattr(mlflow, "log_metrics", lambda **row: row["step"] > 2 or log(**row))
        here.start(build, Steps(("save", 8)))
    with process():
        here.start(build)
    (run,) = mlflows_runs(mlflow)
    for key in ("loss", "eval_loss"):
        assert of_mlflow(mlflow, run, key) == curve(calm, key)


def test_another_value_for_a_step_is_kept_apart(here, tmp_path, process, mlflow):
    class Noisy(transformers.Trainer):
        def log(self, logs, *args):
            super().log(logs | {"start": here.launch.attempt}, *args)

    build = builder(tmp_path / "out", cls=Noisy, report_to=["mlflow"], max_steps=5, **OFTEN)
    for steps in Steps(("save", 4)), Steps():
        with process():
            here.start(build, steps)
    (run,) = mlflows_runs(mlflow)
    assert of_mlflow(mlflow, run, "start")[:3] == [(2, 1), (3, 1), (4, 1)]
    assert of_mlflow(mlflow, run, "redone-1/start") == [(4, 2)]


def test_two_trainings_keep_their_two_runs(here, tmp_path, process, mlflow):
    ids = []
    for death in deaths(4), Steps():
        with process():
            for rate, steps in (0.1, Steps()), (0.2, death):
                ids.append(wandb.init(project="sweep").id)
                settings = {"learning_rate": rate, "max_steps": 6, "logging_steps": 2}
                build = builder(tmp_path / f"{rate}", report_to=["wandb", "mlflow"], **settings)
                here.launch = replace(here.launch, attempt=here.launch.attempt - (rate == 0.2))
                here.start(build, steps)
                wandb.finish()
    assert (ids[:2], len({*ids})) == (ids[2:], 2)
    found = [[step for step, _ in of_mlflow(mlflow, run, "loss")] for run in mlflows_runs(mlflow)]
    assert found == [[2, 4, 6]] * 2


def test_the_users_ids_and_folder_are_left_alone(here, tmp_path, process, mlflow, monkeypatch):
    build = builder(tmp_path / "out", report_to=["wandb", "mlflow", "tensorboard"], **OFTEN)
    with process():
        here.start(build, deaths(3))
    own = mlflow.MlflowClient().create_run("0")
    given = {"WANDB_RUN_ID": "theirs", "MLFLOW_RUN_ID": own.info.run_id}
    for name, value in (given | {"TENSORBOARD_LOGGING_DIR": str(tmp_path / "board")}).items():
        monkeypatch.setenv(name, value)
    with process():
        trainer = here.start(build)
        assert wandb.run.id == "theirs"
    assert of_mlflow(mlflow, own, "loss") == curve(trainer, "loss")[1:]
    is_read = not hasattr(trainer.args, "logging_dir")  # an older release has that setting instead
    assert (tmp_path / "board").exists() == is_read


@pytest.mark.parametrize("timeouts", [0, 1])
def test_wandbs_service_gets_only_the_rows_that_it_lacks(
    here, tmp_path, process, monkeypatch, timeouts
):
    """The run is an offline one that says it is not, and the service gets three rows at first."""
    rows, failures = [], []

    def step(_):
        if len(rows) >= 2 and len(failures) < timeouts:
            failures.append(TimeoutError())
            raise failures[0]
        return len(rows)

    monkeypatch.setattr(wandb.Run, "offline", False)
    monkeypatch.setattr(wandb.Run, "step", property(step))
    monkeypatch.setattr(wandb.Run, "log", lambda _, row: rows.append(row))
    build = builder(tmp_path / "out", report_to=["wandb"], logging_steps=1, max_steps=6)
    for steps in deaths(5), Steps():
        del rows[3:]
        with process():
            here.start(build, steps)
    assert len(failures) == timeouts
    assert [row["train/global_step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4, 5, 6]


def test_a_run_that_no_training_has_used_begins_anew(process):
    ids = set()
    for _ in range(2):
        with process():
            ids.add(wandb.init().id)
    assert len(ids) == 2
