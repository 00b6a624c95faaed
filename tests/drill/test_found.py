"""The cases that drills have found."""

import os
import resource
import signal

import pytest
import ray

import raykeep
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.runs import actor_status, incidents


def test_a_full_disk_is_named_though_the_log_is_on_it(cluster, run_dir, faults):
    with raykeep.start(run_dir):
        tally = Tally.options(name="tally").remote(faults)
        limits = 512, resource.RLIM_INFINITY
        resource.prlimit(ray.get(tally.pid.remote()), resource.RLIMIT_FSIZE, limits)
        assert ray.get(tally.add.remote(0))[0] == 1
    assert incidents(run_dir, "cause", "outcome") == [("disk_full", "recovered")]
    [(lost, phases)] = incidents(run_dir, "seconds_lost", "phases")
    assert list(phases) == ["detection", "start", "imports", "setup", "load", "replay", "redo"]
    assert sum(phases.values()) == pytest.approx(lost, abs=0.01)


def test_a_process_killed_as_soon_as_it_shows_has_a_cause(cluster, run_dir, faults):
    with raykeep.start(run_dir):
        tally = Tally.options(name="tally").remote(faults)
        pid = ray.get(tally.pid.remote())
        for _ in range(3):
            os.kill(dead := pid, signal.SIGKILL)
            while (pid := actor_status(run_dir, "tally")["pid"]) == dead:
                pass
        assert ray.get(tally.add.remote(0))[0] == 1
    assert incidents(run_dir, "cause") == ["killed"] * 3


class Saving(raykeep.KeptActor):
    transient = ("faults",)

    def __init__(self, faults):
        self.faults, self.calls = faults, 0
        faults.hook()

    def add(self, ballast):
        self.calls += 1
        return self.calls


def test_a_death_in_a_background_save_says_so(cluster, run_dir, faults):
    with raykeep.start(run_dir, journal_limit="1MiB"):
        saving = Saving.remote(faults)
        ray.get(saving.add.remote(b""))
        faults.arm("before-commit")
        saving.add.remote(bytes(2 << 20))
        wait_for(lambda: incidents(run_dir, "actor"), "the death")
        assert ray.get(saving.add.remote(b"")) == 3
    assert incidents(run_dir, "doing") == ["while saving"]
