"""Counter and log files in the kernel's formats. `test_guest.py` has a real cgroup limit."""

import os
import signal
import subprocess
import sys

import pytest

from raykeep._ray import parent
from raykeep.diagnose.containers import LastReading
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.probe import readings, stacks, wait_status
from raykeep.probe.client import ProcessInfo
from raykeep.probe.kernel_log import KernelLog
from raykeep.probe.watched_process import WatchedProcess
from raykeep.store.pulse import STACKS_SIGNAL, signal_path
from raykeep.util import memory
from tests.support.faults import wait_for

GIB = 1 << 30
MACHINE = {
    "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n",
    "proc/vmstat": "pgfault 9\noom_kill 7\n",
    "proc/self/cgroup": "0::/\n",
}
V2 = {
    "sys/fs/cgroup/memory.max": str(8 * GIB),
    "sys/fs/cgroup/memory.current": str(5 * GIB),
    "sys/fs/cgroup/memory.stat": f"anon 1\ninactive_file {GIB // 4}\nactive_file {3 * GIB // 4}\n",
    "sys/fs/cgroup/memory.events": "low 0\nhigh 0\nmax 40\noom 3\noom_kill 2\noom_group_kill 0\n",
}
V1 = {
    "proc/self/cgroup": "4:memory:/slurm/job_7\n0::/\n",
    "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": str(8 * GIB),
    "sys/fs/cgroup/memory/slurm/job_7/memory.usage_in_bytes": str(5 * GIB),
    "sys/fs/cgroup/memory/slurm/job_7/memory.stat": f"active_file 9\ntotal_inactive_file 0\ntotal_active_file {GIB}\n",
    "sys/fs/cgroup/memory/slurm/job_7/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize(
    ("files", "expected", "kills"),
    [
        ({}, (64, 24, "machine", 48, 24), ("the machine's", 7)),
        (V2, (8, 4, "cgroup v2", 6, 2), ("the cgroup's", 2)),
        (V1, (8, 4, "cgroup v1", 48, 4), ("the cgroup's", 2)),  # Ray does not see this limit
    ],
)
def test_the_limit_and_the_count_of_kills_are_the_innermost(tmp_path, files, expected, kills):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = memory.of_node(memory.Monitor(0.75, -1), tmp_path)
    assert tuple(each / GIB if isinstance(each, int) else each for each in found) == expected
    assert readings.oom_kills(tmp_path) == kills


def test_a_kill_by_the_kernel_needs_its_word_or_its_count(tmp_path):
    (path := tmp_path / "kmsg").write_text("3,1,5,-;Out of memory: Killed process 77 (old)\n")
    log = KernelLog(path)
    with path.open("a") as file:
        file.write(
            "3,9,812500,-;Memory cgroup out of memory: Killed process 912 (ray::Policy) total-vm:9kB\n"
        )
    own, _ = log.about([912])
    assert (len(own), log.about([77])[0], log.about([91])[0]) == (1, [], [])

    def cause(**evidence):
        return diagnose(Evidence("SYSTEM_ERROR", **evidence)).cause

    killed, counted = (
        {"wait_status": signal.SIGKILL},
        {"oom_kills": 1, "oom_counter": "the cgroup's"},
    )
    assert cause(kernel_log=own) == cause(**killed, **counted) == cause(**counted) == "host_oom"
    assert cause(**killed) == cause(**killed, **counted, others_killed=True) == "killed"
    assert cause(wait_status=signal.SIGSEGV, **counted) == "crash"
    assert cause(oom_kills=1, oom_counter="the machine's") == "unknown"


def test_the_actor_that_took_the_memory_is_named_when_a_bystander_dies():
    neighbours = {
        "idle": (GIB, GIB, [1]),
        "large": (5 * GIB, 5 * GIB, [2]),
        "hog": (GIB, GIB, [3, 4]),
    }
    detail = "Top 10 memory users: PID\tMEM(GB)\tCOMMAND, 2\t5.00\tray::A, 4\t3.00\tpython, 3\t1.00\tray::B"
    verdict = diagnose(Evidence("NODE_OUT_OF_MEMORY", detail, neighbours=neighbours))
    assert verdict.evidence[-1] == "hog took the memory: it grew by 3.0 GiB to 4.0 GiB"

    # Its growth is a small part of the node's, and another process is larger.
    rise, detail = [[0, GIB, 10 * GIB], [9, GIB, 30 * GIB]], f"{detail}\n9\t17.00\tredis"
    evidence = Evidence("NODE_OUT_OF_MEMORY", detail, neighbours=neighbours, memory_curve=rise)
    assert diagnose(evidence).evidence[-1].startswith("process 9 (redis), which is no kept actor")


def test_a_container_that_is_killed_whole_is_named_only_if_it_was_full(tmp_path):
    (folder := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    for setting, expected in (("0", None), ("1", folder.stat().st_ino)):
        (folder / "memory.oom.group").write_text(f"{setting}\n")
        assert readings.oom_group(tmp_path) == expected

    def cause(used, rise, **evidence):
        last = LastReading(used * GIB, 200 * GIB, rise * GIB)
        return diagnose(Evidence(node_death="Ray says so", container=last, **evidence)).cause

    assert cause(199, 0) == cause(180, 8) == cause(199, 0, hang=["no answer"]) == "host_oom"
    assert cause(180, 0) == cause(40, 8) == cause(199, 0, recorded_signal="SIGTERM") == "node_lost"


def test_an_old_kernel_tells_the_status_only_until_the_process_is_reaped(monkeypatch):
    monkeypatch.setattr(parent, "_GET_INFO", 0)
    with subprocess.Popen(["sleep", "100"]) as process:
        early, late = wait_status.ExitWatch(process.pid), wait_status.ExitWatch(process.pid)
        process.kill()
        assert wait_for(early.status, "the zombie") == signal.SIGKILL
    assert late.status() is None
    early.close(), late.close()


def test_stacks_are_had_without_tracing_from_a_process_that_holds_the_gil(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "from_outside", lambda pid, **_: "")
    path = signal_path(tmp_path / "a.pulse", STACKS_SIGNAL)
    script = f"""
import faulthandler, re
faulthandler.register({STACKS_SIGNAL}, file := open({str(path)!r}, "w"))
def backtrack():
    print(flush=True)
    re.match("(a*)*b", "a" * 99)
backtrack()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = stacks.stacks_of(process.pid, tmp_path / "a.pulse")
        process.kill()
    assert "in backtrack" in found


def test_a_dead_workers_last_output_is_found_though_ray_has_moved_its_log(tmp_path):
    (log := tmp_path / "worker.err").write_text("long ago\n")
    watched = WatchedProcess(os.getpid(), ProcessInfo("a", "", "", str(log)), None)
    watched.exit_watch.close()
    log.write_text("long ago\nlast words\n")
    assert watched.last_stderr() == "last words\n"
    os.renames(log, tmp_path / "old/worker.err")
    assert watched.last_stderr() == "last words\n"
