import random
import signal
from dataclasses import replace
from itertools import pairwise

import pytest

from raykeep.diagnose.exits import Evidence
from raykeep.diagnose.jobs import ProcessExit, Silence, cause_of_stop, of_a_command, of_silence
from raykeep.diagnose.log_verdict import Finding, events_of, explain
from raykeep.supervisor.attempt_result import reason_to_give_up
from raykeep.supervisor.memory_curves import MemoryCurve

MIB = 1 << 20
QUIET, RAISED = Finding("none", []), Finding("exception", ["KeyError"], rank=2)
LAUNCHER = ProcessExit(
    100.0, 1, "torchrun", None, Evidence(wait_status=1 << 8), is_the_command=True
)


def ended(time, rank, status, **more):
    name = "helper" if rank is None else f"rank {rank}"
    return ProcessExit(time, 2, name, rank, Evidence(wait_status=status), **more)


@pytest.mark.parametrize(
    ("others", "log", "expected"),
    [
        # The peer of a large rank fails before that one is gone.
        ([ended(98, 0, 1 << 8), ended(98.5, 1, signal.SIGKILL)], RAISED, ("killed", 1)),
        # A rank that ignores its launcher's SIGTERM gets a SIGKILL.
        ([ended(60, 2, 1 << 8), ended(90, 0, 9, ended_by_the_job=True)], RAISED, ("exception", 2)),
        ([ended(99, None, signal.SIGKILL)], RAISED, ("exception", 2)),
        ([ended(99, None, signal.SIGSEGV)], QUIET, ("crash", None)),
        ([ended(1, None, signal.SIGKILL), ended(99, None, 1 << 8)], QUIET, ("exit", None)),
        ([ended(1, 3, signal.SIGKILL)], Finding("hang", ["timeout"]), ("killed", 3)),
        ([ended(99, 3, 15, signal=(99, "SIGTERM", "from 7"))], RAISED, ("terminated", 3)),
    ],
)
def test_the_first_cause_is_found(others, log, expected):
    finding, _ = of_a_command(LAUNCHER, others, log, "")
    assert (finding.cause, finding.rank) == expected


@pytest.mark.parametrize(
    ("log", "doing"),
    [
        ("step 1\nSaving to out/1\n", "while saving"),
        ("step 1\nSaving to out/1\ncould not link the latest\n", "while saving"),
        ("step 1\nSaving to out/1\nsaved\n", None),
        ("step 1\nSaving to out/1\nstep 2\n", None),
    ],
)
def test_a_kill_that_leaves_no_line_is_placed_in_its_save(log, doing):
    said = explain({"output": events_of([log])})
    finding, _ = of_a_command(LAUNCHER, [ended(99, 1, signal.SIGKILL)], said, "")
    assert (finding.cause, finding.doing) == ("killed", doing)


def peers_traceback(*functions):
    frames = "".join(
        f'  File "t.py", line 1, in {a}\n    self.{b}(x)\n' for a, b in pairwise(functions)
    )
    error = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
    return f"step 4\nTraceback (most recent call last):\n{frames}{error}\n"


@pytest.mark.parametrize(
    ("functions", "is_a_save"),
    [
        ("_maybe_log_save_evaluate nested_gather", False),
        ("save_logs_and_checkpoints evaluate", False),
        ("checkpoint save_for_backward", False),
        ("_load_from_checkpoint load_full_state_dict", False),
        ("should_save_checkpoint", False),
        ("save_metrics save_hyperparameters", False),
        ("_maybe_log_save_evaluate _save_checkpoint", True),
        ("save_logs_and_checkpoints async_save_model", True),
        ("_save_optimizer_and_scheduler", True),
        ("save", True),
    ],
)
def test_a_peers_traceback_shows_a_save_only_by_a_function_that_just_saves(functions, is_a_save):
    log = peers_traceback("<module>", *functions.split(), "all_gather")
    said = explain({"output": events_of([log])})
    finding, _ = of_a_command(LAUNCHER, [ended(99, 1, signal.SIGKILL)], said, "")
    assert (finding.cause, finding.doing == "while saving") == ("killed", is_a_save)


NO_SCRIPT = "/usr/bin/python3: can't open file '/w/t.py': [Errno 2] No such file or directory\n"
RANK_FAILED = "E0304 11:20:43.2 900 api.py:869] failed (exitcode: 2) local_rank: 0 (pid: 9)\n"


@pytest.mark.parametrize(
    ("log", "code", "cause"),
    [
        (NO_SCRIPT + RANK_FAILED, 1, "not_found"),
        ("slurmstepd: error: execve(): trainer: No such file or directory\n", 2, "not_found"),
        ("", 127, "not_found"),
        ("run.sh: line 2: module: command not found\n", 3, "exit"),
        (f"{NO_SCRIPT}step 1\n", 3, "exit"),
    ],
)
def test_a_missing_command_is_the_cause_unless_the_job_went_on(log, code, cause):
    command = replace(LAUNCHER, evidence=Evidence(wait_status=code << 8))
    assert of_a_command(command, [], explain({"": events_of([log])}), log)[0].cause == cause


def test_an_abort_on_the_way_out_after_an_exception_is_no_crash():
    rank, words = ended(99, 2, signal.SIGABRT), "terminate called without an active exception"
    causes = [of_a_command(LAUNCHER, [rank], log, words)[0].cause for log in (RAISED, QUIET)]
    assert causes == ["exception", "crash"]


def test_a_child_that_is_killed_with_its_parent_is_not_blamed():
    crashed = replace(LAUNCHER, evidence=Evidence(wait_status=signal.SIGSEGV))
    finding, _ = of_a_command(crashed, [ended(99.9, None, signal.SIGKILL, parent=1)], QUIET, "")
    assert finding.cause == "crash"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "killed"),
        ({"has_rebooted": True}, "node_lost"),
        ({"is_this_machine": False, "has_rebooted": True}, "unknown"),
        ({"is_this_machine": False, "seconds_to_slurms_end": -30}, "time_limit"),
        ({"seconds_to_slurms_end": 9000}, "killed"),
        ({"oom_kills_since": 1}, "killed"),
        ({"oom_kills_since": 1, "memory_used": 97}, "host_oom"),
    ],
)
def test_silence_is_read_no_further_than_it_goes(changes, cause):
    silence = Silence("noon", "node", True, False, 40, 100, 0, None, False, None)
    assert of_silence(replace(silence, **changes)).cause == cause


def test_a_sigterm_is_a_time_limit_only_at_the_limit():
    causes = [cause_of_stop("SIGTERM", 1000, end) for end in (None, 5000, 1010)]
    assert causes == ["terminated", "terminated", "time_limit"]


def test_a_run_that_dies_at_one_step_is_given_up_before_its_budget():
    assert reason_to_give_up(3, 10, [4, 7, 7, 7]) is None
    assert "finished no step" in reason_to_give_up(3, 10, [7, 7, 7, 7])


@pytest.mark.parametrize(("mib_an_hour", "warnings"), [(0, 0), (300, 1)])
def test_a_slow_leak_under_a_sawtooth_is_seen_within_hours(mib_an_hour, warnings):
    curve, noise, found = MemoryCurve(), random.Random(0), []
    for second in range(4 * 3600):
        size = 4000 + mib_an_hour * second / 3600 + second % 7 * 50 + noise.uniform(0, 20)
        curve.add(second, int(size * MIB), 0)
        found += filter(None, [curve.warning(int((20_000 - size) * MIB))])
    assert len(found) == warnings
