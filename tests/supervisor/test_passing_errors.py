"""An error that may pass gets one more try, and old restarts are forgiven. No Ray is started."""

import re
import sys

import pytest

from raykeep.supervisor.restarts import FORGIVEN_SECONDS, Failure, Restarts
from tests.support.runs import Job, cli, incidents, status

# `plan` says what each start raises, and in which step. It keeps a run or its own checkpoints.
TRAINER = """
import contextlib, os, pathlib, sys
keeps_a_run, plan = sys.argv[1] == "run", sys.argv[2].split(",")
with open("starts", "a+") as starts:
    how, _, at = [*plan, *["none"] * 5][starts.tell()].partition("@")
    starts.write("x")

def work(step):
    if str(step) == at and how == "killed":
        os.kill(os.getpid(), 9)
    if str(step) == at:
        raise {
            "oom": RuntimeError(f"CUDA out of memory. Tried to allocate {os.getpid()} MiB"),
            "service": ConnectionRefusedError(111, "Connection refused"),
            "caught": ConnectionRefusedError(111, "Connection refused"),
            "bug": ValueError("a bug"),
        }[how]

def train_a_run():
    from raykeep.driver.launch.claim import claimed
    from raykeep.driver.launch.ending import EndRecorder
    from raykeep.driver.launch.stop_handler import StopHandler
    from raykeep.store.folder import RunFolder
    from raykeep.store.mark import Mark, finished_steps, write_mark
    from raykeep.store.states import RunState

    folder = RunFolder(pathlib.Path("run").resolve())
    with StopHandler(5) as stop, claimed(folder, None) as claim, EndRecorder(claim, stop) as end:
        for step in range(finished_steps(folder), 5):
            work(step)
            write_mark(folder, claim.lease, Mark(step + 1, {}, [], {}, [], 0), b"")
        end.state = RunState.FINISHED

with contextlib.suppress(*[OSError] * (how == "caught")):
    if keeps_a_run:
        train_a_run()
    for step in range(len([*pathlib.Path().glob("saved-*")]), 0 if keeps_a_run else 5):
        work(step)
        pathlib.Path(f"saved-{step + 1}").write_text("weights")
        print(f"step {step + 1} loss 0.1" if sys.argv[1] == "prints" else "working")
"""

# Its exit status hides the trainer's.
SCRIPT = 'sleep 99 & "$0" train.py "$1" "$2" 2>&1 | tee train.log; kill -9 %1; sleep 0.1'


@pytest.fixture
def supervised(tmp_path, timeouts):
    """Runs the trainer, and returns its output and how often it has been started."""
    timeouts(service=0.5)
    (tmp_path / "train.py").write_text(f"import time; time.sleep(0.3){TRAINER}")  # to be traced

    def supervised(kind, plan, *, guard=None, code=0):
        flags = ["--checkpoints=saved-*", "--resume-with=--resume"] * (kind == "saves")
        words = ["launch", "--dir=run", *flags, "--", "bash", "-c", SCRIPT, sys.executable]
        if guard is not None:
            words = ["guard", "--dir=run", *guard, sys.executable, "train.py"]
        with Job(tmp_path, "-m", "raykeep", *words, kind, plan, cwd=tmp_path) as job:
            job.finish(code)
        return job.stderr, len((tmp_path / "starts").read_text())

    return supervised


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["prints", *(pytest.param(each, marks=pytest.mark.long) for each in ("run", "saves"))]
)
def test_each_error_gets_a_restart_until_one_comes_back_at_its_step(supervised, run_dir, kind):
    output, starts = supervised(kind, "service@1,oom@2,oom@3,oom@3", code=1)
    assert (starts, status(run_dir)["state"]) == (4, "failed")
    assert incidents(run_dir, "cause") == ["service", "gpu_oom", "gpu_oom", "gpu_oom"]
    assert "waiting 0.5 s for the service" in output
    for report in (output, cli("status", run_dir).stdout, cli("explain", run_dir).stdout):
        tries = re.findall(r"the (first|second) try, at [\d:]+: RuntimeError: .*?(\d+) MiB", report)
        assert [nth for nth, _ in tries[:2]] == ["first", "second"]
        assert tries[0][1] != tries[1][1]
        assert "gave up: the error came back at the same step" in report
    assert (supervised(kind, "")[1], status(run_dir)["state"]) == (5, "finished")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["run", "prints", "saves"])
@pytest.mark.parametrize(
    ("plan", "code", "starts"),
    [("oom@0", 1, 1), ("bug@2", 1, 1), ("caught@2", 0, 1), ("killed@2", 0, 2)],
)
def test_other_ends_are_judged_as_without_a_pipe(supervised, kind, plan, code, starts):
    assert supervised(kind, plan, code=code)[1] == starts


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "flags", "starts"),
    [
        ("run", [], 1),
        ("run", ["--restarts=5"], 2),
        ("run", ["--restarts=5", "--restart-on=killed"], 1),
        ("run", ["--restarts=5", "--restart-on=default,disk_full"], 2),
        ("prints", ["--restarts=5"], 1),
        ("prints", ["--restarts=5", "--restart-on=exception"], 3),
    ],
)
def test_guard_gives_the_try_to_a_run_unless_told_otherwise(supervised, kind, flags, starts):
    plan, code = "service@2,service@2", int(starts < 3)
    assert supervised(kind, plan, guard=flags, code=code)[1] == starts


def test_a_week_of_rare_failures_does_not_use_up_the_budget():
    restarts = Restarts(2)
    failures = [Failure(n * FORGIVEN_SECONDS, "killed", step=n) for n in range(1, 169)]
    assert {restarts.take_one(each) for each in failures} == {None}


@pytest.mark.parametrize(
    ("seconds", "steps"), [(60, [1, 2, 3]), (FORGIVEN_SECONDS, [9, 8, 8]), (1e6, [None] * 3)]
)
def test_a_failure_counts_until_it_is_both_old_and_got_over(seconds, steps):
    restarts = Restarts(2)
    failures = [Failure(n * seconds, "killed", step=step) for n, step in enumerate(steps)]
    assert [*map(restarts.take_one, failures)] == [None, None, "--restarts is 2"]


def test_an_error_before_the_next_starts_first_step_has_come_back():
    first = Failure(0.0, "service", step=7, checkpoint=1.0)
    assert Failure(9.0, "service", checkpoint=1.0).repeats(first)
    assert not Failure(9.0, "service", step=6, checkpoint=1.0).repeats(first)
    assert not Failure(9.0, "service", checkpoint=2.0).repeats(first)


def test_an_error_at_the_same_step_of_a_commands_next_run_is_another():
    first = Failure(0.0, "gpu_oom", step=3, run="sft")
    assert Failure(9.0, "gpu_oom", step=3, run="sft").repeats(first)
    assert not Failure(9.0, "gpu_oom", step=3, run="grpo").repeats(first)
