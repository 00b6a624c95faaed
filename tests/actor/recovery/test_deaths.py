"""One scenario, killed at every point that matters and compared with its undisturbed run."""

import os
import random
import signal

import pytest
import ray

import raykeep
from tests.support.actors import Tally
from tests.support.faults import Faults
from tests.support.runs import incidents, kill_actor

pytestmark = pytest.mark.usefixtures("no_copies")


def scenario(run_dir, faults, arm_late=()):
    """Hundreds of calls pending at once. Call 3n is add(n), 3n+1 samples, and 3n+2 only looks."""
    with raykeep.start(run_dir) as run:
        tally = Tally.options(name="tally").remote(faults)

        def burst(values):

            return [
                ref
                for n in values
                for ref in (tally.add.remote(n), tally.sample.remote(), tally.digest.remote())
            ]

        results = ray.get(burst(range(100)))
        run.checkpoint()
        results += ray.get(burst(range(100, 150)))
        for point in arm_late:
            faults.arm(point)
        run.checkpoint()
        results += ray.get(burst(range(150, 250)))
        return results, ray.get(tally.digest.remote())


@pytest.fixture(scope="module")
def undisturbed(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    results = scenario(folder / "run", Faults(folder / "faults"))
    assert results[1][0] == 250
    return results


# Each list is one run, in which the actor dies once at each point.
DEATHS = {
    "around calls": [
        "in-init",
        "before-add-0",  # the first call
        *("before-add-30", "in-add-50", "after-add-210"),
        *("in-sample-9", "after-answer-sample-61"),  # a random draw
    ],
    "around the journal": [
        "after-shard-write",  # in the first save
        "before-call-add-60",  # between the update and the journal
        *("before-answer-digest-92", "after-answer-digest-122"),  # recording a read
        "after-call-add-150",  # between the journal and the reply
    ],
    "in a reply and in recoveries": [
        "before-reply",
        *("in-add-40", "after-replay-call-add-30"),
        *("in-add-120", "after-read-table"),
    ],
}


@pytest.mark.parametrize("points", DEATHS.values(), ids=DEATHS)
def test_a_death_changes_no_result(undisturbed, run_dir, faults, points):
    for point in points:
        faults.arm(point)
    assert scenario(run_dir, faults) == undisturbed
    assert faults.armed() == []
    assert incidents(run_dir, "actor") == ["tally"] * len(points)
    assert {*incidents(run_dir, "check")} <= {"identical", None}
    assert incidents(run_dir, "check")[-1] == "identical"


@pytest.mark.parametrize(
    "points",
    [["after-segment", "after-shard-write", "before-commit", "after-commit"], ["after-discard"]],
    ids=["up to its commit", "in its pruning"],
)
def test_a_death_in_a_later_save_changes_no_result(undisturbed, run_dir, faults, timeouts, points):
    timeouts(back_off=0.01)
    assert scenario(run_dir, faults, arm_late=points) == undisturbed
    assert faults.armed() == []
    assert incidents(run_dir, "outcome") == ["recovered"] * len(points)


@ray.remote(num_cpus=0)
def other_caller(tally, name):
    return ray.get([tally.note.remote(name, n) for n in range(400)])


def test_two_callers_each_keep_their_order(cluster, run_dir, faults):
    for point in ("in-note-driver-50", "in-note-task-120", "after-call-note-300"):
        faults.arm(point)
    with raykeep.start(run_dir):
        tally = Tally.remote(faults)
        task = other_caller.remote(tally, "task")
        own = ray.get([tally.note.remote("driver", n) for n in range(400)])
        assert own == ray.get(task) == list(range(1, 401))
        seen = ray.get(tally.digest.remote())[-1]
    assert seen == {"driver": list(range(400)), "task": list(range(400))}
    assert faults.armed() == []


@pytest.mark.drills
def test_kills_from_outside_with_thousands_of_calls_pending(cluster, tmp_path, faults):
    def play(run_dir, kills):
        with raykeep.start(run_dir, journal_limit="2MiB"):
            tally = Tally.options(name="tally").remote(faults)
            methods = random.Random(0).choices(["add", "sample", "digest"], k=3000)
            refs = [getattr(tally, m).remote(*[n] * (m == "add")) for n, m in enumerate(methods)]
            for at, sig in kills:
                ray.get(refs[at])
                kill_actor(run_dir, "tally", sig)
            return ray.get(refs)

    kills = [
        (0, signal.SIGKILL),
        (400, signal.SIGTERM),
        (900, signal.SIGKILL),
        (1500, signal.SIGHUP),
    ]
    assert play(tmp_path / "killed", kills) == play(tmp_path / "calm", [])


def test_a_read_whose_reply_was_lost_is_answered_from_its_own_place(cluster, run_dir, faults):
    class Muted(Tally):
        def lose_next_reply(self):
            """The reply of the next read never leaves, though the calls after it go on."""
            import asyncio

            from raykeep.calls.ordering import CallSequencer

            submit = CallSequencer.submit

            async def submit_and_linger(sequencer, call):
                outcome = await submit(sequencer, call)
                if call.header.method == "digest":
                    await asyncio.Event().wait()
                return outcome

            CallSequencer.submit = submit_and_linger

        lose_next_reply = raykeep.readonly(lose_next_reply)

    with raykeep.start(run_dir):
        tally = Muted.remote(faults)
        ray.get([tally.add.remote(0), tally.lose_next_reply.remote()])
        read = tally.digest.remote()
        assert ray.get([tally.add.remote(n) for n in (1, 2)])[-1][0] == 3
        assert ray.wait([read], timeout=0)[0] == []
        os.kill(ray.get(tally.pid.remote()), signal.SIGKILL)
        assert ray.get(read)[0] == 1


def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(cluster, run_dir, faults):
    with raykeep.start(run_dir) as run:
        tally = Tally.options(name="tally").remote(faults)
        for n in range(3):
            tally.add.remote(n)
            run.checkpoint()
        before = ray.get(tally.digest.remote())
        newest = max((run_dir / "actors/tally/checkpoints").iterdir())
        shard = max(newest.glob("*.safetensors"), key=lambda path: path.stat().st_size)
        with shard.open("r+b") as file:
            file.seek(-1000, os.SEEK_END)
            file.write(b"\xff")
        kill_actor(run_dir, "tally")
        assert ray.get(tally.digest.remote()) == before
    (done,) = incidents(run_dir, "done")
    assert f"{shard.name} is damaged" in done


def test_old_checkpoints_and_their_journal_are_removed(cluster, run_dir, faults):
    with raykeep.start(run_dir, journal_limit="100KiB") as run:
        tally = Tally.options(name="tally").remote(faults)
        for _ in run.steps(20):
            ray.get([tally.add.remote(n) for n in range(50)])
    home = run_dir / "actors/tally"
    assert 2 <= len(list((home / "checkpoints").iterdir())) <= 4
    # Each of the 1,000 records holds 6 KiB of generator state.
    assert sum(path.stat().st_size for path in (home / "journal").iterdir()) < 1 << 20
