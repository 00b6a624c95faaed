"""Each cause that can be made here, made for real."""

import ctypes
import json
import mmap
import os
import re
import resource
import signal
import sys
import threading

import psutil
import pytest
import ray

import raykeep
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.store.folder import RunFolder
from raykeep.store.nodes import read_reports
from tests.support.faults import on_small_disk, wait_for
from tests.support.runs import (
    BARE_RAY,
    cli,
    incidents,
    kill_actor,
    run_python,
    status,
    survivors,
)

pytestmark = pytest.mark.slow


class EngineDeadError(Exception):
    """Named as vLLM's is."""


def native_thread_without_room():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (8 << 20),) * 2)
    try:
        threading.stack_size(1 << 30)
        threading.Thread(target=print).start()
    except RuntimeError:  # as a native library does, which cannot raise
        print("libgomp: Thread creation failed: Resource temporarily unavailable", file=sys.stderr)
        sys.stderr.flush()
        os.abort()


def new_without_room():
    ctypes.CDLL("libstdc++.so.6")._Znwm(ctypes.c_size_t(1 << 60))


def fault():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def engine_dead():
    raise EngineDeadError("EngineCore encountered an issue")


def by(number):
    return lambda: (os.kill(os.getpid(), number), threading.Event().wait())


# How it dies, the cause, and the cause with no wait status and no kernel log.
ENDS = {
    "SIGKILL": (by(signal.SIGKILL), "killed", "unknown"),
    "SIGTERM": (by(signal.SIGTERM), "terminated", "terminated"),
    "SIGHUP": (by(signal.SIGHUP), "hangup", "hangup"),
    "segfault": (lambda: ctypes.string_at(0), "crash", "crash"),
    "os._exit": (lambda: os._exit(3), "exit", "unknown"),
    "sys.exit": (lambda: sys.exit(3), "exit", "exit"),
    "thread": (native_thread_without_room, "process_limit", "process_limit"),
    "new": (new_without_room, "host_oom", "host_oom"),
    "fault": (fault, "gpu_fault", "gpu_fault"),
    "engine": (engine_dead, "exception", "exception"),
}


class Mortal(raykeep.KeptActor):
    def end(self, how, once):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not once.exists():
            once.touch()
            ENDS[how][0]()
        return how

    def refuse(self, message):
        raise RuntimeError(message)


def test_each_death_is_named_with_and_without_the_wait_status(cluster, run_dir, tmp_path, capfd):
    with raykeep.start(run_dir) as run:
        actor = Mortal.options(name="a").remote()
        for step, how in zip(run.steps(len(ENDS)), ENDS, strict=True):
            assert ray.get(actor.end.remote(how, tmp_path / str(step))) == how
        with pytest.raises(RuntimeError, match="out of memory"):  # which poisons nothing
            ray.get(actor.refuse.remote("CUDA out of memory. Tried to allocate 2 GiB"))
    found = status(run_dir)["incidents"]
    assert incidents(run_dir, "step", "doing", "outcome") == [
        (step, "in end", "recovered") for step in range(len(ENDS))
    ]
    for (how, (_, cause, blind)), incident in zip(ENDS.items(), found, strict=True):
        assert incident["cause"] == cause, how
        assert incident["ray_exit_type"] == "SYSTEM_ERROR"
        assert incident["seconds_lost"] > 0
        if how not in ("sys.exit", "fault", "engine"):  # which the actor reports itself
            keys = "ray_exit_type", "ray_exit_detail", "recorded_signal", "stderr"
            assert diagnose(Evidence(**{key: incident[key] for key in keys})).cause == blind, how
        if how in ("SIGTERM", "SIGHUP", "segfault", "fault"):
            assert "test_causes.py" in incident["stacks"], how
    printed = "".join(capfd.readouterr())
    assert printed.count("a died at step") == len(ENDS)
    # Ray holds a repeated message back until its next one, so an earlier test's may show here.
    shown = re.findall(r"A worker died.*?Worker PID: (\d+)", printed)
    assert len(shown) == printed.count("A worker died")
    assert set(map(int, shown)).isdisjoint(incident["pid"] for incident in found)
    assert "will be retried" not in printed
    report = json.loads(cli("explain", run_dir, "--json").stdout)
    assert (report["cause"], report["actor"], report["step"]) == ("exception", "a", len(ENDS) - 1)


class Parent(raykeep.KeptActor):
    transient = ("block",)

    def fork(self):
        """Returns the MiB that it had before. Its share of them depends on the other workers."""
        before = psutil.Process().memory_info()
        self.block = b"x" * (300 << 20)
        for _ in range(2):
            if os.fork() == 0:
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # with its parent
                self.block += b"" if _ else b"y"  # the first makes a copy of its own
                ctypes.PyDLL(None).sleep(1000)
        return (before.rss - before.shared) >> 20


def test_the_probe_counts_shared_pages_once_comes_back_and_ends_with_the_run(cluster, run_dir):
    def probe():
        (report,) = read_reports(RunFolder(run_dir), 1)
        return report

    with raykeep.start(run_dir):
        most = 600 + ray.get(Parent.options(name="parent").remote().fork.remote())
        wait_for(lambda: "parent" in probe().actors, "a report")
        wait_for(lambda: 600 < probe().actors["parent"].memory >> 20 < most, "the family's memory")
        first = probe().pid
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: probe().pid != first and len(probe().actors) == 2, "a new probe")
        kill_actor(run_dir, "watchdog", signal.SIGKILL)
        (node,) = status(run_dir)["nodes"]
        second = psutil.Process(probe().pid)
    assert incidents(run_dir, "actor", "cause", "outcome") == [("watchdog", "killed", "recovered")]
    assert node["memory"]["ray_threshold"] <= 0.95 * psutil.virtual_memory().total
    # Plasma leaves 2 KiB for dlmalloc's bookkeeping, and dlmalloc rounds the rest up.
    asked = ray.cluster_resources()["object_store_memory"] - 2048
    assert asked <= node["object_store"]["size"] < asked + (1 << 20)
    assert all([node["shm"]["free"], node["disk"]["free"], node["threads"]["limit"]])
    wait_for(lambda: not survivors([second]), "the probe's end", timeout=10)


class Mapper(raykeep.KeptActor):
    def fill(self, once):
        if not once.exists():
            once.touch()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with open("/dev/shm/block", "w+b") as file:
                file.truncate(1 << 30)
                mmap.mmap(file.fileno(), 1 << 30).write(bytes(64 << 20))


def test_a_bus_error_on_a_full_dev_shm_is_told_from_a_crash(tmp_path, run_dir):
    script = """
import pathlib, sys, ray, raykeep
from tests.watchdog.test_causes import Mapper
with raykeep.start(sys.argv[1]) as run:
    ray.get(Mapper.remote().fill.remote(pathlib.Path(sys.argv[2])))
"""
    python, *prefix = on_small_disk("/dev/shm", "16m")
    run_python(
        tmp_path,
        *prefix,
        sys.executable,
        "-c",
        script,
        run_dir,
        tmp_path / "once",
        python=python,
        env=BARE_RAY,
    )
    assert incidents(run_dir, "cause") == ["shm_full"]
