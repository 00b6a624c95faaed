"""When guard restarts a job, and with what."""

import os
import re
import sys

import pytest

from raykeep.diagnose.log_progress import Novelty, shows_a_step
from tests.support.runs import Job, cli, explained, incidents, status

# It goes on from the step in --resume, and at its first start ends in step 3 as it is told.
TRAINER = """
import argparse, os, pathlib, signal, sys, threading, time
parser = argparse.ArgumentParser()
parser.add_argument("how"), parser.add_argument("--resume")
given = parser.parse_args()
first = int(pathlib.Path(given.resume).read_text()) if given.resume else 0
print(f"resuming from step {first}")

def stuck():
    while True:
        print(time.strftime("%H:%M:%S"), f"waiting for the lock, {time.monotonic():.1f} s")
        time.sleep(0.3)

def fail():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def one_line():
    if first == 0: raise ValueError("a value that is far too bad to go on with")

for step in range(first + 1, 6 if not (given.resume and os.environ.get("GIVES_UP")) else 0):
    if step == 3 and not os.path.exists("once"):
        open("once", "w").close()
        globals()[given.how]()
    print(f"step {step} loss {1 / step:.3f}")
    pathlib.Path(f"saved-{step}").write_text(str(step))
"""
RESUME = "--checkpoints=saved-*", "--resume-with=--resume"


@pytest.fixture
def guard(tmp_path, run_dir):
    (tmp_path / "train.py").write_text(TRAINER)

    def guard(how, *flags, code=0, folder=run_dir, **env):
        words = "-m", "raykeep", "guard", "--dir", folder, *flags, "--", sys.executable
        with Job(tmp_path, *words, "train.py", how, cwd=tmp_path, env=env) as job:
            job.finish(code)
        job.steps = [*map(int, re.findall(r"(?m)^step (\d+)", job.stdout))]
        return job

    return guard


@pytest.mark.slow
@pytest.mark.parametrize("py_spy", [True, False])
def test_a_job_that_only_repeats_itself_is_restarted_with_its_stacks(
    guard, run_dir, tmp_path, py_spy
):
    # As where only a process's ancestors may read its memory.
    refusal = "import shutil; shutil.which = lambda *_, **__: None"
    (tmp_path / "sitecustomize.py").write_text("" if py_spy else refusal)
    job = guard("stuck", "--stall=2", "--restarts=1", *RESUME, PYTHONPATH=str(tmp_path))
    assert job.steps == [1, 2, 3, 4, 5]
    (incident,) = status(run_dir)["incidents"]
    assert (incident["cause"], incident["step"], incident["outcome"]) == ("hang", 2, "restarted")
    assert "only repeated itself" in incident["evidence"][0]
    assert re.search(r"was in stuck \(train.py:\d+\)", incident["evidence"][1])
    assert ("Fatal Python error" in job.stderr) != py_spy
    assert "stuck" in explained(run_dir)["stacks"]
    assert status(run_dir)["warnings"] == []


@pytest.mark.slow
def test_a_silent_save_is_progress_and_mere_silence_is_not(tmp_path, run_dir):
    script = (
        "for n in 1 2 3 4 5 6 7 8; do echo >>saved-1; sleep 0.5; done; touch saving-done; sleep 99"
    )
    words = "-m", "raykeep", "guard", "--dir", run_dir, "--stall=2", *RESUME, "sh", "-c", script
    with Job(tmp_path, *words, cwd=tmp_path) as job:
        job.finish(137)
    assert (tmp_path / "saving-done").exists()
    assert (status(run_dir)["state"], explained(run_dir)["cause"]) == ("failed", "hang")
    assert "printed nothing" in job.stderr


@pytest.mark.parametrize(
    ("lines", "is_progress"),
    [
        ("{{'loss': 0.{n}1, 'epoch': 0.{n}}}", True),
        ("step {n}, took 3 s", True),
        ("Evaluating: {n}0%|#  | {n}/10 [00:0{n}<00:09, 1.{n}it/s]", True),
        ("scored sample {n}", True),
        ("Training: 30%|#  | 3/10 [00:0{n}<00:09, 1.{n}s/it]", False),
        ("2026-03-04 11:20:4{n},12{n} INFO still at step 7 after {n}0 seconds", False),
        ("INFO 03-04 11:2{n}:41 Avg generation throughput: 0.0 tokens/s, Running: 3 reqs", False),
        ("(autoscaler +{n}m5s) Error: No available node types can fulfill resource request", False),
        ("request timed out (attempt {n}) [repeated {n}x across cluster]", False),
    ],
)
def test_a_line_is_progress_unless_only_its_times_differ(lines, is_progress):
    novelty = Novelty()
    news = [novelty.has_news(lines.format(n=n) + "\n") for n in range(1, 6)]
    assert news[1:] == [is_progress] * 4


def test_each_evaluation_is_news_again_after_a_step():
    novelty = Novelty()
    lines = ["step 1", "validating batch 1", "validating batch 1", "step 2", "validating batch 1"]
    assert [novelty.has_news(f"{each}\n") for each in lines] == [True, True, False, True, True]


@pytest.mark.slow
def test_the_causes_to_restart_on_can_be_chosen(guard, run_dir, tmp_path):
    assert guard("fail", "--restarts=1", "--restart-on=default, GPU-OOM", *RESUME).steps[-1] == 5
    (tmp_path / "once").unlink()
    job = guard("killed", "--restarts=1", "--restart-on=gpu_oom", "--restart-on=hang", code=137)
    assert "gave up: killed is not in --restart-on" in job.stderr
    assert incidents(run_dir, "cause", "outcome") == [("gpu_oom", "restarted"), ("killed", "lost")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--restarts=1", "--restart-on=oom"], "'oom' is none of host_oom, "),
        (["--restart-on=hang"], "add --restarts N"),
        (["--stall=0"], "above 0"),
    ],
)
def test_a_wrong_flag_is_named(run_dir, flags, text):
    assert text in cli("guard", "--dir", run_dir, *flags, "true").stderr


@pytest.mark.slow
def test_a_first_launch_resumes_an_unfinished_job_and_no_other(guard, tmp_path):
    assert guard("killed", *RESUME, code=137).steps == [1, 2]
    assert guard("killed", *RESUME).steps == [3, 4, 5]
    for step in (4, 5):
        (tmp_path / f"saved-{step}").unlink()
    assert guard("killed", *RESUME, folder=tmp_path / "new", SLURM_RESTART_COUNT="1").steps == [
        4,
        5,
    ]
    anew = guard("killed", *RESUME)
    assert (anew.steps[0], "starting anew, and not with --resume saved-5" in anew.stderr) == (
        1,
        True,
    )


@pytest.mark.slow
def test_a_restart_that_ends_well_without_a_step_is_reported(guard, run_dir):
    job = guard("killed", "--restarts=1", *RESUME, GIVES_UP="1")
    (warning,) = status(run_dir)["warnings"]
    assert (warning["kind"], "the last was 2" in warning["text"]) == ("no_step", True)
    assert f"warning: {warning['text']}" in job.stderr


def test_a_setting_or_a_resume_is_no_step():
    idle = "Total optimization steps = 30\nContinuing from global step 30\n 0%| | 0/30 [00:00<?]"
    assert not shows_a_step(idle)
    assert shows_a_step(f"{idle}\r 70%|###| 21/30 [00:01<00:02]")


@pytest.mark.slow
def test_a_raise_on_the_line_of_its_if_is_an_exception(guard, run_dir):
    guard("one_line", code=1)
    assert "ValueError: a value" in explained(run_dir)["evidence"][0]
    assert explained(run_dir)["cause"] == "exception"


@pytest.mark.slow
def test_an_error_of_the_supervisors_own_is_not_blamed_on_the_command(run_dir):
    cli("guard", "--dir", run_dir, "true")
    os.mkdir(run_dir / "supervisor/run.json")
    done = cli("guard", "--dir", run_dir, "true")
    assert (done.returncode, "cannot run" in done.stderr) == (125, False)
    assert re.search("the supervisor itself failed.*Is a directory.*run.json", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "code", "named"),
    [
        (["guard", "--", "trainer9"], 127, "trainer9"),
        (["guard", "--", "env", "A=1", "trainer9"], 127, "trainer9"),
        (["guard", "--", "bash", "-c", "true; /proc/version"], 126, "/proc/version"),
        (["guard", "--", "sh", "train9.sh"], 2, "train9.sh"),
        (["guard", "--", sys.executable, "-m", "trainer9"], 1, "trainer9"),
        (["launch", "--", sys.executable, "train9.py"], 2, "train9.py"),
        (["launch", "--", "bash", "-c", "trainer9 | cat"], 127, "trainer9"),
    ],
)
def test_a_missing_command_is_named_and_not_restarted(run_dir, command, code, named):
    done = cli(command[0], "--dir", run_dir, "--restarts=2", *command[1:])
    now = status(run_dir)
    assert (done.returncode, now["cause"], now["supervisor"]["restarts"]) == (code, "not_found", 0)
    assert named in now["evidence"][0]
