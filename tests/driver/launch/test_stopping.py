"""A user's own script: the clean stop, its own handlers, and forked children."""

import os
import signal
import sys
import threading
import time

import psutil
import pytest
import ray

import raykeep
from raykeep.fast_tier.client import is_holder
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.runs import (
    BARE_RAY,
    Job,
    actor_status,
    cli,
    incidents,
    run_python,
    status,
    survivors,
)
from tests.support.terminal import Terminal, python

# Each step lasts until its gate is opened.
GATED = """
import os, signal, sys, time, ray, raykeep
signal.signal(signal.SIGINT, signal.default_int_handler)
run_dir, gates, grace = sys.argv[1:]
class Gated(raykeep.KeptActor):
    def work(self, gate):
        while not os.path.exists(gate):
            time.sleep(0.02)
with raykeep.start(run_dir, grace=float(grace)) as run:
    gated = Gated.remote()
    for step in run.steps(3):
        ray.get(gated.work.remote(f"{gates}/{step}"))
    print("trained")
"""


def in_a_step(job, run_dir):
    job.until(lambda: actor_status(run_dir, "Gated").get("doing") == "in work", "the call")
    return psutil.Process(actor_status(run_dir, "Gated")["pid"])


@pytest.mark.slow
def test_a_signal_to_every_process_lets_the_step_finish(tmp_path, run_dir):
    with Job(tmp_path, "-c", GATED, run_dir, tmp_path, 60) as job:
        actor = in_a_step(job, run_dir)
        everyone = job.signal_everything(signal.SIGUSR1, signal.SIGTERM)
        time.sleep(2)
        assert survivors([actor]) == [actor]
        (tmp_path / "0").touch()
        job.finish(75)
    now = status(run_dir)
    assert (now["state"], now["step"], now["incidents"]) == ("stopped", 1, [])
    assert (job.stdout, survivors(everyone)) == ("", [])
    assert "Traceback" not in job.stderr


@pytest.mark.parametrize("how", ["grace", "second Ctrl-C", "raykeep stop"])
def test_a_step_that_does_not_end_is_left(cluster, tmp_path, run_dir, how):
    command = "-c", GATED, run_dir, tmp_path, 1 if how == "grace" else 600
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        actor = in_a_step(job, run_dir)
        if how == "raykeep stop":
            assert "stopped after step 0" in cli("stop", run_dir, "--grace=0").stdout
        else:
            job.process.send_signal(signal.SIGINT)
        if how == "second Ctrl-C":
            job.until(lambda: "second Ctrl-C" in job.stderr, "the hint")
            job.process.send_signal(signal.SIGINT)
        job.finish(75)
    actor.wait(timeout=30)
    now = status(run_dir)
    assert (now["state"], now["step"], now["incidents"]) == ("stopped", 0, [])
    assert "Traceback" not in job.stderr


def test_a_main_thread_that_does_not_answer_is_ended(cluster, tmp_path, run_dir):
    script = """
import os, sys, time, raykeep
with raykeep.start(sys.argv[1], grace=1) as run:
    for step in run.steps(3):
        while step:
            try:
                os.kill(os.getpid(), 15)
                time.sleep(600)
            except BaseException:
                pass
"""
    run_python(tmp_path, "-c", script, run_dir, code=75, env={"RAY_ADDRESS": cluster})
    now = status(run_dir)
    assert (now["state"], now["step"], now["cause"]) == ("stopped", 1, "terminated")


def test_handlers_come_back_and_the_same_process_resumes(cluster, run_dir, faults):
    def job(stop_at):
        with raykeep.start(run_dir) as run:
            tally = Tally.remote(faults)
            for step in run.steps(4):
                if step == stop_at:
                    os.kill(os.getpid(), signal.SIGINT)
                counts.append(ray.get(tally.add.remote(step))[0])

    def own(*_):
        raise AssertionError("the run should have had that signal")

    counts, numbers = [], (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
    earlier = signal.signal(signal.SIGINT, own)
    try:
        before, files = list(map(signal.getsignal, numbers)), signal.set_wakeup_fd(-1)
        with pytest.raises(KeyboardInterrupt):
            job(stop_at=1)
        assert (counts, status(run_dir)["state"]) == ([1, 2], "stopped")
        job(stop_at=None)
        assert (list(map(signal.getsignal, numbers)), signal.set_wakeup_fd(files)) == (before, -1)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert (counts, status(run_dir)["state"]) == ([1, 2, 3, 4], "finished")
    assert "raykeep-stop" not in [each.name for each in threading.enumerate()]


def test_a_step_that_cannot_fit_is_not_waited_for(cluster, run_dir):
    def job():
        with raykeep.start(run_dir, grace=4.5) as run:  # of which 4 s are for closing
            for step in run.steps(3):
                if step == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
                for _ in range(5):
                    time.sleep(0.2)
                    naps.append(step)

    naps = []
    with pytest.raises(SystemExit):
        job()
    assert (status(run_dir)["step"], naps.count(2) < 2) == (2, True)


TWO_RUNS = """
import multiprocessing, os, signal, sys, time
import raykeep, torch

def fit():
    # A worker that is terminated at once has not yet replaced the handlers that it inherited.
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
    assert sum(loader) == 28
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join(5 if sys.argv[1] else 0.2)
        if child.exitcode != -signal.SIGTERM:
            child.kill()
            sys.exit("a child outlived its SIGTERM")

if not sys.argv[1]:
    signal.signal(signal.SIGTERM, lambda *_: print("bypassing sigterm"))
    fit()
for name in "ab":
    with raykeep.start(f"{sys.argv[1]}/{name}") as run:
        for step in run.steps(2):
            fit()
"""


def test_forked_workers_never_run_the_handlers(cluster, tmp_path):
    usual = run_python(tmp_path, "-c", TWO_RUNS, "", code=1)
    assert "a child outlived its SIGTERM" in usual.stderr
    job = run_python(tmp_path, "-c", TWO_RUNS, tmp_path, env={"RAY_ADDRESS": cluster})
    assert [status(tmp_path / name)["state"] for name in "ab"] == ["finished"] * 2
    assert "stop" not in job.stdout + job.stderr


def test_under_guard_a_script_is_resumed_and_stopped(cluster, tmp_path, run_dir):
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts=1", "--"
    slow_to_exit = "import atexit, time; atexit.register(time.sleep, 1)" + GATED
    command = *guard, sys.executable, "-c", slow_to_exit, run_dir, tmp_path, 20
    (tmp_path / "0").touch()
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        job.until(lambda: status(run_dir)["step"] == 1, "a step")
        os.kill(status(run_dir)["driver_pid"], signal.SIGKILL)
        job.until(lambda: incidents(run_dir, "outcome") == ["recovered"], "the resume")
        in_a_step(job, run_dir)
        job.process.terminate()
        job.until(lambda: (run_dir / ".stop").exists(), "the request")
        (tmp_path / "1").touch()
        job.finish(75)
    now = status(run_dir)
    assert (now["state"], now["step"]) == ("stopped", 2)
    assert incidents(run_dir, "actor", "cause") == [("driver", "killed")]
    assert f"from process {os.getpid()} " in now["evidence"][0]


@pytest.mark.slow
def test_under_guard_a_script_outlives_its_terminal_and_its_raylet(tmp_path, run_dir):
    (script := tmp_path / "gated.py").write_text(GATED)
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts=1", "--"
    command = python(*guard, sys.executable, script, run_dir, tmp_path, 20)
    (tmp_path / "0").touch()
    with Terminal() as terminal:
        terminal.run(f"PYTHONPATH={BARE_RAY['PYTHONPATH']} {command}")
        wait_for(lambda: status(run_dir)["step"] == 1, "a step")
        terminal.hang_up()
        (tmp_path / "1").touch()
        wait_for(lambda: status(run_dir)["step"] == 2, "a step without the terminal")
        launch = psutil.Process(status(tmp_path / "guard")["supervisor"]["pid"]).children(
            recursive=True
        )
        next(each for each in launch if each.name() == "raylet").kill()
        wait_for(lambda: status(run_dir)["launch"] == 2, "another launch")
        assert [each for each in survivors(launch) if not is_holder(each.pid)] == []
        (tmp_path / "2").touch()
        wait_for(lambda: status(tmp_path / "guard")["state"] != "running", "the end")
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("finished", 3)
    assert incidents(run_dir, "actor", "cause", "outcome") == [("raylet", "node_lost", "recovered")]


def test_a_stopped_watchdog_and_a_stopped_driver_are_hangs(cluster, tmp_path, run_dir, timeouts):
    timeouts(stopped=4)
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts=1", "--"
    command = *guard, sys.executable, "-c", GATED, run_dir, tmp_path, 20
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        in_a_step(job, run_dir)
        os.kill(actor_status(run_dir, "watchdog")["pid"], signal.SIGSTOP)
        job.until(lambda: time.sleep(0.5) or incidents(run_dir, "outcome") == ["recovered"], "it")
        os.kill(status(run_dir)["driver_pid"], signal.SIGSTOP)
        for step in "012":
            (tmp_path / step).touch()
        job.finish()
    assert incidents(run_dir, "actor", "cause") == [("watchdog", "hang"), ("driver", "hang")]
    assert min(incidents(run_dir, "seconds_lost")) >= 0.8 * 4  # the time for which each was stopped


@pytest.mark.slow
def test_a_script_whose_ray_dies_says_so_quickly(tmp_path, run_dir):
    with Job(tmp_path, "-c", GATED, run_dir, tmp_path, 20, env=BARE_RAY) as job:
        in_a_step(job, run_dir)
        everyone = job.everyone()
        next(each for each in everyone if each.name() == "gcs_server").kill()
        job.finish(1)
    assert "its gcs_server, process" in job.stderr
    assert not (run_dir / ".stop").exists()
    assert (status(run_dir)["state"], status(run_dir)["cause"]) == ("failed", "node_lost")
    wait_for(lambda: not survivors(everyone), "the others to end", timeout=20)
