"""A trainer in CURE's shape under `raykeep launch`, on two ZeRO-3 ranks."""

import json
import os
import shutil
import signal

import pytest

from tests.support.cure_job import EXAMPLE, Checkout
from tests.support.runs import cli, incidents, metrics, status
from tests.support.tiny_model import write_tiny_model

pytestmark = [pytest.mark.cure, pytest.mark.timeout(600)]
TRAIN = "python", "-m", "train"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory, model):
    checkout = Checkout(tmp_path_factory.mktemp("plain") / "cure", model, save_interval=1)
    with checkout.python(EXAMPLE) as job:
        job.finish()
    assert checkout.weights("iter1") != checkout.weights("iter2")
    return checkout


def test_two_iterations_end_with_the_plain_weights_through_each_kind_of_fault(
    tmp_path, model, plain
):
    checkout = Checkout(tmp_path / "cure", model, save_interval=1)
    points = {
        "kill": ["micro-batch:5", "save:1", "execute:2", "driver:4"],
        "hold": ["driver:2", "evaluate:2"],
    }
    with checkout.launch("python", EXAMPLE, **points) as job:
        held = checkout.hold_at(job, "driver:2")
        for pid in (job.process.pid, status(checkout.run_dir)["driver_pid"]):
            os.kill(pid, signal.SIGHUP)
        held.unlink()
        checkout.hold_at(job, "evaluate:2")
        assert cli("stop", checkout.run_dir).returncode == 0
        job.finish(75)
    assert status(checkout.run_dir)["state"] == "stopped"
    with checkout.launch("python", EXAMPLE) as last:
        last.finish()

    assert [*map(checkout.weights, ("iter1", "optimized"))] == [
        *map(plain.weights, ("iter1", "iter2"))
    ]
    assert checkout.results() == plain.results()
    assert checkout.passes("micro-batch") == plain.passes("micro-batch") + 1
    assert checkout.passes("driver") == plain.passes("driver") + 1
    assert incidents(checkout.run_dir, "cause") == ["killed"] * 4
    assert (status(checkout.run_dir)["state"], status(checkout.run_dir)["step"]) == ("finished", 4)
    rows = metrics(checkout.run_dir)
    assert [(row["step"], row["samples"]) for row in rows] == [(step, 6) for step in range(4)]
    assert all(row["grad_norm"] > 0 for row in rows)
    assert [row.get("bon_2x2/acc") for row in rows] == [0.5, None, 0.5, None]
    assert min(int(each.name) for each in (checkout.run_dir / "snapshots").iterdir()) >= 2
    assert not (checkout.run_dir / "trainings").exists()
    assert sorted(os.listdir(checkout.ckpt)) == [
        *(".lock", "iter1", "iter2", "optimized", "progress.json")
    ]


def test_a_training_over_its_own_input_is_done_once(tmp_path, model, plain):
    checkout = Checkout(tmp_path / "cure", model)
    shutil.copytree(plain.ckpt / "iter1", checkout.ckpt / "optimized")
    shutil.copytree(plain.optimization / "temp_data", checkout.optimization / "temp_data")
    (notes := checkout.ckpt / "optimized/notes.txt").write_text("mine")
    command, where = (*TRAIN, "--pretrain", "ckpt/optimized"), {"folder": "optimization"}
    with checkout.launch(*command, kill=["micro-batch:2"], hold=["micro-batch:5"], **where) as job:
        checkout.hold_at(job, "micro-batch:5")
        assert cli("stop", checkout.run_dir, "--grace", "8").returncode == 0
        job.finish(75)
    assert (status(checkout.run_dir)["state"], status(checkout.run_dir)["step"]) == ("stopped", 1)

    data = checkout.optimization / "temp_data/rl_code_data.json"
    data.write_text(json.dumps(json.loads(own := data.read_text())[::-1]))
    with checkout.launch(*command, **where) as job:
        assert "rl_code_data_content was" in job.finish(1).stderr
    data.write_text(own)

    with checkout.launch(*command, kill=["saved:1"], **where) as job:
        job.finish()
    assert checkout.weights() == plain.weights()
    assert (checkout.passes("micro-batch"), checkout.passes("saved")) == (6 + 2, 2)
    assert notes.read_text() == "mine"
