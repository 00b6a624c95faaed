import ctypes
import os
import subprocess
import time

import psutil
import pytest
import ray

import raykeep
from tests.support.faults import wait_for
from tests.support.runs import kill_actor, survivors


class Launcher(raykeep.KeptActor):
    @raykeep.readonly
    def start(self, **options):
        return subprocess.Popen(["/bin/sleep", "600"], **options).pid

    @raykeep.readonly
    def fork(self):
        if not (pid := os.fork()):
            ctypes.PyDLL(None).sleep(600)
            os._exit(0)
        return pid

    @raykeep.readonly
    def daemon(self):
        shell = "setsid sleep 600 >/dev/null 2>&1 & echo $!"
        return int(subprocess.check_output(shell, shell=True))


@pytest.fixture
def started():
    processes = []
    yield processes
    for each in survivors(processes):
        each.kill()


def test_a_killed_actors_children_end_with_it_and_a_living_ones_stay(cluster, run_dir, started):
    def note(*refs):
        started.extend(found := [*map(psutil.Process, ray.get(list(refs)))])
        return found

    with raykeep.start(run_dir):
        victim, other = (Launcher.options(name=name).remote() for name in ("victim", "other"))
        spared = note(other.start.remote(), other.daemon.remote())
        # Nothing but the probe's last look tells whose this one is.
        doomed = note(victim.start.remote(start_new_session=True, env={}))
        time.sleep(2.5)
        doomed += note(victim.start.remote(env={}), victim.fork.remote(), victim.daemon.remote())
        doomed += note(victim.start.remote(start_new_session=True))
        kill_actor(run_dir, "victim")
        wait_for(lambda: not survivors(doomed), "the orphans' end", timeout=20)
        assert survivors(spared) == spared
    wait_for(lambda: not survivors(spared), "the end of the rest, with the run", timeout=20)


def test_a_forked_worker_leads_a_process_group_for_rays_own_clean_up(cluster):
    assert ray.get(ray.remote(num_cpus=0)(lambda: os.getpgid(0) == os.getpid()).remote())
