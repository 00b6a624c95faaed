"""Each tracker's real client continues one run through a death, a resume and a rollback."""

import json
import signal
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raykeep.cli.main import main
from raykeep.events.callback import RunView
from raykeep.integrations import TensorBoard
from raykeep.integrations.trackers import base
from raykeep.store.folder import RunFolder
from tests.support.faults import wait_for
from tests.support.made_run import MadeRun
from tests.support.runs import Job, metrics, run_python, status, survivors
from tests.support.steered import command


def on_the_board(folder, name):
    return [
        (each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(name)
    ]


def test_an_outage_loses_no_step_and_repeats_none(run_dir, monkeypatch):
    (run := MadeRun(run_dir)).add_steps(300)
    monkeypatch.setattr(base, "_RETRY_SECONDS", 0.0)
    board, writes = TensorBoard(), []

    def fails_once(points, write=board.write):
        writes.append(write(points))
        if len(writes) == 2:
            raise ConnectionError

    board.write = fails_once
    board.on_start(RunView(RunFolder(run_dir)))
    with pytest.raises(ConnectionError):
        board.on_resume(300)
    run.add_steps(2)
    board.on_step(300, {})
    board.on_end({"state": "finished"})
    steps, values = zip(*on_the_board(run_dir / "tensorboard", "loss"), strict=True)
    assert steps == tuple(range(302))
    assert values == pytest.approx([row["loss"] for row in metrics(run_dir)])


def in_wandb(run_dir, axis="step"):
    """Reads an offline run's log: blocks of 32 KiB, in which a record may come in parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run_dir.glob("wandb/offline-run-*/run-*.wandb")
    data, at, parts, curves, config = path.read_bytes(), 7, b"", defaultdict(list), {}
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            record, parts = Record.FromString(parts), b""
            items = *record.history.item, *record.config.update
            row = {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}
            config |= row if record.HasField("config") else {}
            for key, value in row.items() if record.HasField("history") else ():
                curves[key].append((row.get(axis), value))
    return path.stem.removeprefix("run-"), curves, config


@pytest.mark.steering
@pytest.mark.timeout(600)
def test_one_tracked_run_has_each_step_once(cluster, run_dir, tmp_path, monkeypatch, timeouts):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(uri := f"sqlite:///{tmp_path}/mlflow.db")
    client.create_experiment("tests", str(tmp_path / "artifacts"))
    trackers = {
        "TensorBoard": {},
        "MLflow": {"experiment": "tests", "tracking_uri": uri},
        "WandB": {"project": "tests"},
    }
    env = {"RAY_ADDRESS": cluster, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    timeouts(last_events=100)
    options = {"callbacks": trackers, "snapshots": {"every": 2}}
    gates = {"3": str(tmp_path / "never")}
    with Job(tmp_path, *command(run_dir, 6, gates=gates, **options), env=env) as job:
        job.until(lambda: status(run_dir)["step"] == 3, "three steps")
        everyone = job.everyone()
        job.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not survivors(everyone), "the trackers' process to end")
    (tracked,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (tracked.info.status, tracked.data.metrics["batch"]) == ("KILLED", 2)
    run_python(tmp_path, *command(run_dir, 6, **options), env=env)
    first = [(row["step"], row["loss"]) for row in metrics(run_dir)]
    assert main(["rollback", str(run_dir), "--step", "2"]) == 0
    for steps in (4, 8, 9):
        run_python(
            tmp_path, *command(run_dir, steps, rate=0.3, allow_change=True, **options), env=env
        )
    losses = [(row["step"], row["loss"]) for row in metrics(run_dir)]
    assert (status(run_dir)["warnings"], losses[3] != first[3]) == ([], True)

    board = run_dir / "tensorboard"
    assert on_the_board(board, "loss") == [(step, pytest.approx(v)) for step, v in losses]
    assert on_the_board(board, "raykeep/change") == [(2, 1)]

    name, curves, config = in_wandb(run_dir)
    assert name == json.loads((run_dir / "run.json").read_text())["id"]
    assert (curves["loss"], curves["raykeep/change"], config["rate"]) == (losses, [(2, 1)], 0.3)

    def in_mlflow(key):
        return sorted(
            (e.step, e.value) for e in client.get_metric_history(tracked.info.run_id, key)
        )

    (again,) = client.search_runs([tracked.info.experiment_id])
    assert (again.info.run_id, again.info.status) == (tracked.info.run_id, "FINISHED")
    assert (in_mlflow("loss"), in_mlflow("redone-1/loss")) == (first + losses[6:], losses[2:6])
    assert (again.data.params, again.data.tags["raykeep.change.2"]) == (
        {"rate": "0.1"},
        "{'rate': 0.3}",
    )
