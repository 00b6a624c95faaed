"""The outer loop in `examples/cure`, with a training that only rewrites a file."""

import json
import os
import signal

import numpy
import pytest
from safetensors.numpy import save_file

from tests.support.cure_job import EXAMPLE, Checkout
from tests.support.runs import cli, incidents, status

# Like CURE's own, its save is not atomic.
TRAIN = """
import json, struct, sys
from pathlib import Path
from cpu_hooks import point

weights = Path(sys.argv[2], "model.safetensors").read_bytes()
weights += b"".join(Path(f"temp_data/rl_{e}_data.json").read_bytes() for e in ("code", "case"))
size = len(weights)
header = json.dumps({"all": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
Path("ckpt/optimized").mkdir(exist_ok=True)
Path("ckpt/events.out.tfevents.1").touch()
with open("ckpt/optimized/model.safetensors", "wb") as file:
    point("save")
    file.write(struct.pack("<Q", len(header)) + header.encode() + weights)
"""


def checkout_in(path):
    (base := path.parent / "base").mkdir(exist_ok=True)
    save_file({"all": numpy.arange(3)}, base / "model.safetensors")
    checkout = Checkout(path, base)
    (checkout.optimization / "train.py").write_text(TRAIN)
    return checkout


def run(checkout, code=0, **points):
    with checkout.python(EXAMPLE, **points) as job:
        return job.finish(code)


@pytest.fixture
def checkout(tmp_path):
    return checkout_in(tmp_path / "cure")


@pytest.fixture
def undisturbed(tmp_path):
    run(checkout := checkout_in(tmp_path / "undisturbed"))
    return checkout


def assert_same(checkout, undisturbed):
    assert checkout.weights() == checkout.weights("iter2") == undisturbed.weights()
    assert checkout.results() == undisturbed.results()
    assert sorted(os.listdir(checkout.ckpt)) == [".lock", "iter2", "optimized", "progress.json"]


def test_a_kill_in_any_stage_costs_only_that_stage(checkout, undisturbed):
    kills = "sample:2", "execute:2", "reward:3", "save:2", "evaluate:2"
    for _ in kills:
        assert "was ended by signal 9" in run(checkout, -9, kill=kills).stderr
    run(checkout, kill=kills)
    assert_same(checkout, undisturbed)
    assert [checkout.passes(name) for name in ("sample", "execute", "save", "evaluate")] == [3] * 4
    assert [len(lines) for _, lines in sorted(checkout.results().items())] == [2, 4, 4]


def test_an_iteration_never_trains_on_the_files_of_the_one_before(checkout):
    checkout.configure(total_steps=1)
    run(checkout)
    checkout.configure(total_steps=2, separate_training=False)  # which this training ignores
    before, job = checkout.weights(), run(checkout, 1)
    assert "No such file or directory: 'temp_data/rl_code_data.json'" in job.stderr
    assert "train of iteration 1 has failed with status 1" in job.stderr
    assert checkout.weights() == before


def test_it_does_not_go_on_after_another_job_has_trained_here(checkout):
    run(checkout, -9, kill=["sample:1"])
    (checkout.ckpt / "optimized").mkdir()
    (checkout.ckpt / "optimized/model.safetensors").write_text("trained by CURE's own script")
    assert "something else has changed the model" in run(checkout, 1).stderr
    assert checkout.passes("sample") == 1


def test_an_earlier_jobs_results_are_put_aside(undisturbed):
    before = undisturbed.results()
    undisturbed.ckpt.rename(undisturbed.ckpt.with_name("earlier"))
    run(undisturbed)
    aside = undisturbed.optimization.parent.glob("*/results/*optimized*.before-*")
    kept = [lines for name, lines in before.items() if "optimized" in name]
    assert sorted(len(e.read_text().splitlines()) for e in aside) == sorted(map(len, kept))


@pytest.mark.parametrize("name", ["optimized", "iter40"])
def test_a_model_that_it_has_not_trained_is_not_written_over(checkout, name):
    (checkout.ckpt / name).mkdir(parents=True)
    assert "would write over" in run(checkout, 1).stderr
    assert checkout.passes("sample") == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"pretrained_model": "another"}, "whose pretrained_model is"),
        ({"total_steps": 1}, "too low"),
    ],
)
def test_another_job_does_not_go_on_from_its_progress(undisturbed, setting, message):
    undisturbed.configure(**setting)
    assert message in run(undisturbed, 1).stderr


def test_a_second_job_in_the_checkout_is_refused(checkout):
    with checkout.python(EXAMPLE, hold=["sample:1"]) as first:
        checkout.hold_at(first, "sample:1")
        assert "another job is running" in run(checkout, 1).stderr


@pytest.mark.long
def test_launch_takes_it_through_deaths_a_hang_up_and_a_stop(checkout, undisturbed):
    points = {"kill": ["engine:1", "execute:2"], "hold": ["reward:1", "sample:2", "evaluate:2"]}
    with checkout.launch("python", EXAMPLE, **points) as job:
        checkout.hold_at(job, "reward:1")
        os.kill(status(checkout.run_dir)["driver_pid"], signal.SIGKILL)  # the script
        held = checkout.hold_at(job, "sample:2")
        job.signal_everything(signal.SIGHUP)
        held.unlink()
        checkout.hold_at(job, "evaluate:2")
        assert cli("stop", checkout.run_dir).returncode == 0
        job.finish(75)
    assert "which has died" in job.stderr
    assert job.stderr.count("raykeep: level") == job.stderr.count("raykeep: level Actors") == 1
    assert json.loads((checkout.ckpt / "progress.json").read_text())["stage"] == "evaluate"
    with checkout.launch("python", EXAMPLE) as job:
        job.finish()
    assert_same(checkout, undisturbed)
    assert incidents(checkout.run_dir, "cause") == ["killed"] * 3


@pytest.mark.long
def test_launch_does_not_restart_a_stage_that_raises(checkout):
    (checkout.optimization / "reward.py").write_text("raise KeyError('no such task')")
    with checkout.launch("python", EXAMPLE) as job:
        job.finish(1)
    assert job.stdout.count("starting reward.py") == 1
    assert "reward.py of iteration 0 has failed" in job.stderr
    assert status(checkout.run_dir)["state"] == "failed"
