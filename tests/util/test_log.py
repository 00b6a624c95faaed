"""One switch shows what a recovery does, and no error vanishes."""

import ast
import errno
import logging
import re
import threading

import pytest
import ray

import raykeep
from raykeep.calls import stream
from raykeep.cli.main import main
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.util import log
from raykeep.util.periodic import Periodic
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.runs import ROOT, run_python

JOB = """
import sys, time, ray, raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults
with raykeep.start(sys.argv[1]) as run:
    tally = Tally.options(name="tally").remote(Faults(sys.argv[2]))
    print([ray.get(tally.add.remote(step))[0] for step in run.steps(3)])
    time.sleep(1.5)  # Ray forwards the workers' output every now and then
"""


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(log, "_logged_at", {})


@pytest.mark.parametrize("level", ["", "Info"])
def test_the_switch_shows_each_stage_of_a_recovery(cluster, tmp_path, run_dir, faults, level):
    faults.arm("in-add-2")
    env = {"RAY_ADDRESS": cluster, log.VARIABLE: level, "RAY_DEDUP_LOGS": "0"}
    job = run_python(tmp_path, "-c", JOB, run_dir, faults.folder, env=env)
    assert "[1, 2, 3]" in job.stdout
    stages = (
        "tally asks the watchdog",
        "tally died at step 2 in add",
        "decided for tally: Restart",
        "admitted tally",
        "recovering .* from checkpoint 2",
        "loading .*/checkpoints/",
        "replaying add",
        "tally is ready: restored step 0",
    )
    shown = [each for each in stages if re.search(rf"INFO raykeep\..* {each}", job.stderr)]
    assert shown == (list(stages) if level else [])
    assert "DEBUG" not in job.stderr


def test_a_wrong_level_is_named(monkeypatch, capsys, run_dir):
    monkeypatch.setenv(log.VARIABLE, "loud")
    assert main(["status", "."]) == 1
    assert "one of debug, info, warning, error, not 'loud'" in capsys.readouterr().err
    with pytest.raises(raykeep.RaykeepError, match=log.VARIABLE), raykeep.start(run_dir):
        pass
    assert not run_dir.exists()


def test_an_ignored_error_leaves_one_line_that_says_where(caplog):
    caplog.set_level(logging.DEBUG, "raykeep")
    for _ in range(3):
        with log.ignoring(ValueError):
            int("x")
    (line,) = caplog.messages
    assert "test_an_ignored_error_leaves_one_line_that_says_where ignored ValueError: inv" in line
    with pytest.raises(KeyError), log.ignoring(ValueError):
        raise KeyError


def test_an_error_that_was_survived_is_not_blamed_for_a_later_exit(caplog):
    full = OSError(errno.ENOSPC, "No space left on device")
    with caplog.at_level("DEBUG", "raykeep"):
        log.ignored(full)
        with log.reporting("deleting old checkpoints"):
            raise full
    outputs = *caplog.messages, f"OSError: {full}"
    causes = [diagnose(Evidence(wait_status=3 << 8, stderr=each)).cause for each in outputs]
    assert causes == ["exit", "exit", "disk_full"]


# These are answers, such as "there is no such file yet", and not faults.
ANSWERS = {
    *("FileNotFoundError", "NotADirectoryError", "IsADirectoryError", "BlockingIOError"),
    *("ChildProcessError", "asyncio.CancelledError", "KeyboardInterrupt"),
}


def test_every_except_clause_raises_or_uses_its_error():
    def is_silent(clause):
        caught = set(re.findall(r"[\w.]+", ast.unparse(clause.type)))
        raises = any(isinstance(each, ast.Raise) for each in ast.walk(clause))
        return not (raises or clause.name or caught <= ANSWERS)  # ruff finds an unused name

    clauses = [
        (f"{path}:{node.lineno}", node)
        for path in (ROOT / "raykeep").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ExceptHandler)
    ]
    assert len(clauses) > 100
    assert [where for where, clause in clauses if is_silent(clause)] == []


def test_a_periodic_task_that_fails_is_reported_once_and_goes_on(caplog):
    calls = []

    def task():
        calls.append(1)
        raise KeyError("a bug")

    (periodic := Periodic("counting", 0.001, task)).start()
    wait_for(lambda: len(calls) > 3, "further calls")
    periodic.stop(timeout=None)
    (record,) = caplog.records
    assert (record.levelname, record.exc_info[0]) == ("WARNING", KeyError)
    assert "counting failed" in record.message


def test_a_cancelled_call_is_passed_though_the_thread_that_tells_of_it_once_failed(
    cluster, run_dir, faults, monkeypatch, caplog
):
    tick, failed = stream.CallStream.tick, threading.Event()

    def fail_once(self):
        if not failed.is_set():
            failed.set()
            raise RuntimeError("a bug")
        return tick(self)

    with raykeep.start(run_dir):
        tally = Tally.remote(faults)
        ray.get(tally.add.remote(0))
        monkeypatch.setattr(stream.CallStream, "tick", fail_once)
        argument = ray.remote(num_cpus=0)(wait_for).remote(bool, "ever")
        doomed, successor = tally.add.remote(argument), tally.add.remote(1)
        assert failed.wait(60)
        ray.cancel(argument, force=True)
        assert ray.get(successor, timeout=60)[0] == 2
        with pytest.raises(ray.exceptions.RayError):
            ray.get(doomed)
    assert "cancelled calls failed" in caplog.text
