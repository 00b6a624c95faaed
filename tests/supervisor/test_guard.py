"""`raykeep guard` on small commands that need neither Ray nor torch."""

import getpass
import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.faults import wait_for
from tests.support.runs import Job, cli, explained, incidents, status, survivors
from tests.support.terminal import Terminal, python

pytestmark = pytest.mark.slow

# It says when it is ready, and goes on until its gate is opened.
WAITS = """
import os, signal, sys, time
{before}
print("waiting", os.getpid())
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
print("through")
"""
POLITE = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved') or 3))"
DEAF = "for n in (2, 15): signal.signal(n, lambda n, _: print('got', n))"


@pytest.fixture
def guard(tmp_path, run_dir):
    def guard(*words, flags=()):
        return Job(tmp_path, "-m", "raykeep", "guard", "--dir", run_dir, *flags, "--", *words)

    return guard


@pytest.fixture
def waiter(tmp_path):
    def waiter(before=""):
        (script := tmp_path / "waiter.py").write_text(WAITS.format(before=before))
        return sys.executable, str(script), str(tmp_path / "gate")

    return waiter


def log(run_dir):
    path = run_dir / "output.log"
    return "\n" + path.read_text(errors="replace") if path.exists() else ""


def waiting(run_dir, times=1):
    """The pid of the command's Python, once the supervisor knows of it."""

    def pids():  # an unbuffered print writes its line in parts
        return re.findall(r"(?m)^waiting (\d+)\s", log(run_dir))

    wait_for(lambda: len(pids()) >= times, "the command to start")
    pid = int(pids()[-1])
    wait_for(
        lambda: pid in [p["pid"] for p in status(run_dir)["supervisor"]["processes"]], "a look"
    )
    return pid


def test_streams_and_exit_status_pass_through_and_are_kept(guard, run_dir):
    script = "import sys; print('out'); print('err', file=sys.stderr); sys.exit(7)"
    with guard(sys.executable, "-c", script, flags=["--restarts=2"]) as job:
        assert job.finish(7).stdout == "out\n"
    assert "\nerr\n" in job.stderr
    assert {"out", "err"} <= set(log(run_dir).splitlines())
    assert "another start would not help" in job.stderr
    now = status(run_dir)
    assert (now["state"], now["cause"], now["supervisor"]["exit_status"]) == ("failed", "exit", 7)
    assert "failed, exit status 7" in cli("status", run_dir).stdout

    with guard("head", "-c", "5000", "/dev/urandom") as job:
        job.process.wait()
    assert (status(run_dir)["state"], explained(run_dir)["cause"]) == ("finished", "exit")


def test_an_exception_is_named_and_not_tried_again(guard, run_dir):
    with guard(sys.executable, "-c", "print('step 12'); {}['lr']", flags=["--restarts=2"]) as job:
        job.finish(1)
    found = explained(run_dir)
    assert (found["cause"], found["step"]) == ("exception", 12)
    assert "KeyError: 'lr'" in found["evidence"][0]
    assert status(run_dir)["supervisor"]["restarts"] == 0


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--", "/proc"], 126, "cannot run /proc"),
        ([], 1, "needs a command"),
        (["--grace=soon", "true"], 2, "not a number of seconds"),
        (["--restarts=-1", "true"], 2, "not a whole number"),
        (["--checkpoints=out/*", "true"], 1, "go together"),
        (["--restarts=1", "--checkpoints=out", "--resume-with=-r", "true"], 1, "out/checkpoint-*"),
        (["--dir=/proc/guard", "true"], 1, "cannot write the run folder"),
    ],
)
def test_bad_input_is_named(run_dir, words, code, text):
    done = cli("guard", "--dir", run_dir, *words)
    assert (done.returncode, text in done.stderr) == (code, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_folder_in_use_or_with_anothers_log_is_refused(guard, waiter, run_dir, tmp_path):
    (tmp_path / "output.log").write_text("mine")
    assert "is not raykeep's" in cli("guard", "--dir", tmp_path, "true").stderr
    with guard(*waiter()):
        waiting(run_dir)
        refusal = cli("guard", "--detach", "--dir", run_dir, "true")
        assert f"in use by process {status(run_dir)['supervisor']['pid']}" in refusal.stderr
        assert (refusal.returncode, status(run_dir)["state"]) == (1, "running")


@pytest.mark.parametrize("reader", ["closed", "stalled"])
def test_a_reader_never_holds_the_job_up(run_dir, reader):
    script = "for n in range(24_000): print('x' * 999)"
    command = [sys.executable, "-m", "raykeep", "guard", "--dir", run_dir, sys.executable, "-c"]
    with subprocess.Popen([*command, script], stdout=subprocess.PIPE) as process:
        if reader == "closed":
            process.stdout.close()
        wait_for(lambda: status(run_dir)["state"] == "finished", "the end")
        if reader == "stalled":
            assert b"the reader fell behind" in process.stdout.read()
    assert (process.returncode, log(run_dir).count("x" * 999)) == (0, 24_000)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_stop_is_passed_on_once_and_its_sender_is_named(guard, waiter, run_dir, wrapped):
    shell = ["sh", "-c", '"$@"; exit', "sh"] * wrapped
    with guard(*shell, *waiter(POLITE), flags=["--restarts=2"]) as job:
        waiting(run_dir)
        job.process.terminate()
        job.finish(143 if wrapped else 3)
    assert job.stdout.count("saved") == 1
    now = status(run_dir)
    assert (now["state"], now["cause"], now["incidents"]) == ("stopped", "terminated", [])
    (sent,) = now["signals"]
    assert (sent["name"], sent["pid"], sent["user"]) == ("SIGTERM", os.getpid(), getpass.getuser())
    assert " ".join(psutil.Process().cmdline()[1:3]) in sent["command"]


def test_a_job_that_ignores_a_signal_to_all_gets_it_once_and_is_killed(guard, waiter, run_dir):
    with guard(*waiter(DEAF), flags=["--grace=1"]) as job:
        waiting(run_dir)
        job.signal_everything(signal.SIGTERM)
        job.finish(137)
    assert job.stdout.count("got 15") == 1
    assert status(run_dir)["state"] == "stopped"


def test_slurms_warning_is_a_time_limit(guard, waiter, run_dir):
    with guard(*waiter(), flags=["--restarts=1"]) as job:
        waiting(run_dir)
        job.process.send_signal(signal.SIGUSR1)
        job.finish(128 + signal.SIGUSR1)
    assert (status(run_dir)["state"], explained(run_dir)["cause"]) == ("stopped", "time_limit")


def test_ctrl_z_holds_nothing_up_and_a_second_ctrl_c_stops_at_once(waiter, run_dir):
    command = "-m", "raykeep", "guard", "--dir", run_dir, "--grace=600", *waiter(DEAF)
    with Terminal() as terminal:
        terminal.run(python(*command))
        pid = waiting(run_dir)
        terminal.type("\x1a")
        terminal.expect("Stopped")
        os.kill(pid, signal.SIGTERM)
        terminal.expect("got 15")
        time.sleep(1.5)  # or the Ctrl-C would be taken for the same request
        terminal.run("fg; echo status=$?")
        front = psutil.Process(status(run_dir)["supervisor"]["pid"]).parent()
        wait_for(lambda: front.status() != psutil.STATUS_STOPPED, "fg")
        terminal.type("\x03")
        terminal.expect("got 2")
        terminal.type("\x03")
        terminal.expect("status=137")
    assert [(s["name"], s["pid"]) for s in status(run_dir)["signals"][1:]] == [("SIGINT", None)] * 2


def test_a_traced_job_can_be_suspended_and_goes_on(guard, waiter, run_dir, tmp_path):
    with guard(*waiter()) as job:
        process = psutil.Process(waiting(run_dir))
        process.suspend()
        wait_for(lambda: "stop" in process.status(), "it to stop")
        (tmp_path / "gate").touch()
        time.sleep(0.5)
        assert "through" not in job.stdout
        process.resume()
        assert "through" in job.finish().stdout


@pytest.mark.parametrize("flags", [[], ["--no-trace"]])
def test_deaths_are_tried_again_within_the_budget(guard, waiter, run_dir, flags):
    with guard(*waiter(), flags=["--restarts=2", *flags]) as job:
        for turn, sig in enumerate([signal.SIGKILL, signal.SIGSEGV, signal.SIGKILL], 1):
            os.kill(waiting(run_dir, turn), sig)
        job.finish(137)
    assert incidents(run_dir, "cause", "outcome") == [
        ("killed", "restarted"),
        ("crash", "restarted"),
        ("killed", "lost"),
    ]
    assert "gave up: --restarts is 2" in job.stderr
    assert (status(run_dir)["state"], explained(run_dir)["cause"]) == ("failed", "killed")


@pytest.mark.parametrize("victim", ["command", "raykeep", "supervisor"])
def test_no_process_is_left_whichever_is_killed(guard, waiter, run_dir, victim):
    daemon = "os.system('setsid sleep 600 &')"
    with guard(*waiter(daemon)) as job:
        pids = {"command": waiting(run_dir), "raykeep": job.process.pid}
        everyone = job.everyone()
        assert "sleep" in [each.name() for each in everyone]
        os.kill(pids.get(victim) or status(run_dir)["supervisor"]["pid"], signal.SIGKILL)
        assert job.process.wait() != 0
        wait_for(lambda: not survivors(everyone), "all to end", timeout=20)
    assert status(run_dir)["cause"] == "killed"


def test_when_everything_was_killed_the_next_command_says_so(guard, waiter, run_dir):
    with guard(*waiter()):
        waiting(run_dir)
    assert "killed outright" in cli("status", run_dir).stdout
    found = explained(run_dir)
    assert (found["state"], found["cause"]) == ("dead", "killed")
    assert "last time, the job died" in cli("guard", "--dir", run_dir, "true").stderr
    assert "last time" not in cli("guard", "--dir", run_dir, "true").stderr


def test_detach_follow_and_stop(waiter, run_dir, tmp_path):
    started = cli("guard", "--detach", "--dir", run_dir, *waiter(POLITE))
    try:
        assert (started.returncode, status(run_dir)["state"]) == (0, "running")
        waiting(run_dir)
        with Job(tmp_path, "-m", "raykeep", "status", "--follow", run_dir) as watcher:
            watcher.until(lambda: "\nwaiting " in watcher.stdout, "the log so far")
            assert "stopped" in cli("stop", run_dir).stdout
            watcher.finish()
    finally:
        again = cli("stop", run_dir, "--grace=0")
    assert "saved\n" in watcher.stdout
    assert "`raykeep stop` was run by process" in watcher.stdout.splitlines()[-1]
    assert "is not running" in again.stdout
    assert json.loads(cli("status", run_dir, "--follow", "--json").stdout)["state"] == "stopped"


@pytest.mark.long
def test_a_leak_is_warned_of_and_each_curve_is_kept(guard, run_dir):
    script = """
import os, time
if os.fork():
    os.wait()
kept = []
for n in range(400):
    kept.append(b"x" * (4 << 20))
    time.sleep(0.1)
"""
    with guard(sys.executable, "-c", script) as job:
        (warning,) = job.until(lambda: status(run_dir).get("warnings"), "the warning")
        child = status(run_dir)["supervisor"]["processes"][0]["pid"]
    assert (warning["kind"], f"process {child} " in warning["text"]) == ("creep", True)
    rows = [*map(json.loads, (run_dir / "supervisor/memory.jsonl").read_text().splitlines())]
    curve = [row["memory"][str(child)] for row in rows if str(child) in row["memory"]]
    assert curve == sorted(curve)
    assert curve[-1] - curve[0] > 128 << 20
    assert len(rows[-1]["memory"]) == 2
