"""NaN, skipped updates and a collapse are noticed; the run stops, or rolls back and skips."""

import math
import random
import sys

import pytest
import torch

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.rules import health as rules
from raykeep.rules.health import StepLog
from raykeep.state import fingerprint
from raykeep.state.live_objects import LiveObjects
from raykeep.state.nan_weights import nan_weight
from raykeep.store.mark import Health
from tests.support.runs import metrics, run_python, status
from tests.support.steered import command, train


def first_collapse(values, **options):
    """Returns the step at which it is noticed, and the one at which it is said to have begun."""
    health, options = Health(), Divergence(**{"collapse": "reward"} | options)
    for step, value in enumerate(values):
        health = rules.after_step(health, options, step, StepLog({options.collapse: value}), {})
        if health.trouble:
            return step, health.since
    return None


@pytest.mark.parametrize("chance", [0.02, 0.3, 0.8])
def test_a_noisy_reward_is_no_collapse(chance):
    """Two prompts a step, which the model solves or not."""
    draw = random.Random(0).random
    rewards = [((draw() < chance) + (draw() < chance)) / 2 for _ in range(3000)]
    assert first_collapse(rewards) is None


def test_a_collapse_is_found_in_either_direction_and_dated():
    gauss = random.Random(0).gauss
    rewards = [gauss(min(step / 50, 0.8) if step < 200 else 0.05, 0.15) for step in range(260)]
    noticed, began = first_collapse(rewards)
    assert (200 < noticed < 210, began) == (True, 200)
    assert first_collapse([1.0] * 30 + [4.0] * 9, collapse="loss")[1] == 30
    assert first_collapse([1.0] * 30 + [4.0] * 30) is None
    assert first_collapse([1.0] * 30 + [0.6] * 30) is None
    assert first_collapse([1 - step / 400 for step in range(400)]) is not None


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (StepLog({"actor/pg_loss": None}, {"actor/pg_loss"}), "actor/pg_loss is NaN"),
        (StepLog({"tests/skipped_updates": 2}), "updates are being skipped"),
        (StepLog({"loss": None, "skipped_updates": 0, "correlation": None}, {"correlation"}), ""),
    ],
)
def test_what_makes_a_step_troubled(log, words):
    trouble = rules.after_step(Health(), Divergence(), 0, log, {}).trouble
    assert (words in trouble, bool(trouble)) == (True, bool(words))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_nan_counts_in_trained_weights_alone(dtype):
    class Holder:
        pass

    def found():
        return nan_weight(actor, fingerprint.take(actor, LiveObjects(hold=False)).fingerprint)

    actor = Holder()
    actor.model = torch.nn.Sequential(layer := torch.nn.Linear(9, 9)).to(dtype)
    layer.register_buffer("placeholder", torch.full((3,), math.nan, dtype=dtype))
    layer.bias.grad = torch.full_like(layer.bias, math.nan)
    layer.bias.data.fill_(-math.inf)
    assert found() == ""
    layer.weight.data.fill_(-math.nan)
    assert found() == "model.0.weight"


def test_a_nan_that_lasts_stops_the_run_and_the_healthy_snapshot_stays(cluster, run_dir, capsys):
    options = {"divergence": Divergence(patience=5), "snapshots": Snapshots(every=1, keep=1)}
    with pytest.raises(RaykeepError, match=r"since step 3: the weights of fit are NaN.*to step 2"):
        train(run_dir, 20, poison={"3": "nan"}, keep=1, **options)
    now = status(run_dir)
    assert (now["state"], now["cause"], now["step"]) == ("failed", "diverged", 8)
    assert now["divergence"]["since"] == 3
    assert [(each["kind"], each["step"]) for each in now["warnings"]] == [
        ("divergence", 3),
        ("divergence", 7),
    ]
    assert "warning: the weights of fit are NaN" in capsys.readouterr().err
    assert main(["rollback", str(run_dir)]) == 0
    assert (status(run_dir)["step"], status(run_dir)["divergence"]) == (2, None)
    train(run_dir, 5, **options)
    assert all(row["loss"] is not None for row in metrics(run_dir))


def test_weights_that_turn_nan_in_the_last_step_are_no_result(cluster, run_dir):
    with pytest.raises(RaykeepError, match="the weights of fit are NaN"):
        train(run_dir, 2, poison={"1": "nan"})
    assert "bits" not in status(run_dir)["summary"]


def test_rollbacks_are_bounded_and_the_second_skips_more(cluster, run_dir):
    poison = dict.fromkeys(map(str, range(3, 20)), "nan")
    options = {"divergence": Divergence(rollbacks=2, patience=2), "snapshots": Snapshots(every=1)}
    for words in ("skips the batch of step 3 ", "steps 2 to 4 ", "after 2 of 2 rollbacks"):
        with pytest.raises(RaykeepError, match=words):
            train(run_dir, 20, poison=poison, **options)
    assert [row.get("batch") for row in metrics(run_dir)] == [0, 1, None, None, None, 5, 6]


@pytest.mark.steering
@pytest.mark.parametrize(("harm", "skipped"), [("nan", [14]), ("collapse", [14, 15])])
def test_a_guarded_script_finishes_unattended(cluster, run_dir, tmp_path, harm, skipped):
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--", sys.executable
    divergence = {"rollbacks": 1, "patience": 3, "collapse": "reward"}
    script = command(
        run_dir, 40, poison={"14": harm}, divergence=divergence, snapshots={"every": 2}
    )
    job = run_python(tmp_path, *guard, *script, env={"RAY_ADDRESS": cluster})
    rows, now = metrics(run_dir), status(run_dir)
    assert [row["step"] for row in rows if row.get("skipped")] == skipped
    assert all(row.get("batch", row["step"]) == row["step"] for row in rows)
    assert (now["state"], now["divergence"], rows[-1]["loss"] < 0.2) == ("finished", None, True)
    assert [each["by"] for each in now["rollbacks"]] == ["divergence"]
    assert "starting again, to roll back" in job.stderr
