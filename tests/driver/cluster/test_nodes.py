import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.faults import on_small_disk, wait_for
from tests.support.nodes import Nodes
from tests.support.runs import (
    Job,
    actor_status,
    cli,
    incidents,
    metrics,
    run_python,
    status,
    survivors,
)

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
import numpy, ray, raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults, wait_for

run_dir, faults, timeout = sys.argv[1], Faults(sys.argv[2]), float(sys.argv[3])

class Roamer(Tally):
    @raykeep.readonly
    def large(self):
        return numpy.full(100_000, self.count)

with raykeep.start(run_dir, room_timeout=timeout) as run:
    tally = Roamer.options(name="tally", resources={"slot": 1}).remote(faults)
    for step in run.steps(6):
        large = tally.large.remote()  # it lies on the actor's node until it is fetched
        ray.wait([large], fetch_local=False)
        ray.get(tally.add.remote("first"))
        run.log(added=ray.get(tally.add.remote(step)), large=ray.get(large)[0])
        run.checkpoint()
        wait_for(lambda: not (faults.folder / f"hold-{step}").exists(), "the test")
"""

PAIR = """
import signal, sys
import raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults

with raykeep.start(sys.argv[1]):
    pair = [Tally.options(name=n, resources={"desk": 1}).remote(Faults(sys.argv[2])) for n in "ab"]
    while True:
        signal.pause()
"""


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        yield nodes


def is_stopped(run_dir):
    pid = actor_status(run_dir, "tally").get("pid")
    with suppress(psutil.NoSuchProcess):
        return pid and psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_a_run_waits_for_a_node_fences_the_old_one_and_at_last_stops(nodes, tmp_path, faults):
    def command(name, timeout):
        return "-c", SCRIPT, tmp_path / name, faults.folder, timeout

    run_dir, first = tmp_path / "run", nodes.add(slot=1)
    run_python(tmp_path, *command("calm", 60), env=nodes.env)

    faults.arm("in-add-1", sig=signal.SIGSTOP)
    (hold := faults.folder / "hold-3").touch()
    with Job(tmp_path, *command("run", 600), env=nodes.env) as job:
        job.until(lambda: is_stopped(run_dir), "the pause in a call")
        old = psutil.Process(actor_status(run_dir, "tally")["pid"])
        paused = first.signal_everything(signal.SIGSTOP)
        job.until(lambda: "tally is waiting for a node with 1 slot free" in job.stderr, "the wait")
        assert "tally is waiting for a node" in cli("status", run_dir).stdout
        second = nodes.add(slot=1)
        job.until(lambda: status(run_dir)["step"] == 3, "the new node")
        # Alone at first, so that its raylet cannot end it before it tries to finish its call.
        nodes.wake([old])
        wait_for(lambda: not survivors([old]), "the old process to find itself replaced")
        nodes.wake(paused)
        assert "(raylet)" not in job.stdout + job.stderr
    assert incidents(run_dir, "actor", "doing", "cause") == [("tally", "in add", "node_lost")]

    with Job(tmp_path, *command("run", 1), env=nodes.env) as job:
        job.until(lambda: "step 3 of" in job.stderr, "the resume")
        job.until(lambda: actor_status(run_dir, "tally").get("state") == "ready", "the actor")
        second.kill_everything()
        hold.unlink()
        assert "gave up: it waited 1 s for a node with 1 slot free" in job.finish(1).stderr
        assert "ActorLost" in job.stderr
    assert incidents(run_dir, "actor", "cause")[1:] == [
        ("driver", "unknown"),
        ("tally", "node_lost"),
    ]
    assert incidents(run_dir, "outcome")[-1] == "lost"

    nodes.add(slot=1)
    run_python(tmp_path, *command("run", 60), env=nodes.env)
    assert metrics(run_dir) == metrics(tmp_path / "calm")
    assert cli("verify", run_dir).returncode == 0


@pytest.mark.drills
def test_an_actor_whose_room_went_to_another_says_so(nodes, tmp_path, run_dir, faults):
    def waits_for_room(name):
        return f"{name} is waiting for a node with 1 desk free" in job.stderr

    with (
        nodes.add(desk=1) as first,
        nodes.add(desk=1),
        Job(tmp_path, "-c", PAIR, run_dir, faults.folder, env=nodes.env) as job,
    ):
        job.until(
            lambda: all(actor_status(run_dir, n).get("state") == "ready" for n in "ab"), "both"
        )
        pids = {name: actor_status(run_dir, name)["pid"] for name in "ab"}
        on_first = {process.pid for process in first.everyone()}
        displaced, survivor = "ab" if pids["a"] in on_first else "ba"
        first.kill_everything()
        job.until(lambda: waits_for_room(displaced), "the first wait")
        # Ray gives the freed desk to either of them.
        while actor_status(run_dir, displaced)["pid"] == pids[displaced]:
            os.kill(old := actor_status(run_dir, survivor)["pid"], signal.SIGKILL)
            stale = {old, pids[displaced]}
            job.until(
                lambda stale=stale: {actor_status(run_dir, n)["pid"] for n in "ab"} - stale,
                "a restart",
            )
        job.until(lambda: waits_for_room(survivor), "the second wait")
        assert list(status(run_dir)["waiting"]) == [survivor]


def test_a_node_that_does_not_see_the_run_folder_is_named(nodes, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    script = "import raykeep, sys; raykeep.start(sys.argv[1]).__enter__()"
    with nodes.add(prefix=on_small_disk(shared, "1m")):
        refusal = run_python(tmp_path, "-c", script, shared / "run", code=1, env=nodes.env).stderr
    assert f"every node must see the run folder {shared / 'run'}, but" in refusal
    assert ") does not see it" in refusal
