"""Whatever is stuck says what it waits for, and `call_timeout` ends the wait."""

import threading

import pytest
import ray

import raykeep
from tests.support.faults import wait_for
from tests.support.runs import incidents, status


@ray.remote(num_cpus=0)
def rollout(actor, gate):
    wait_for(gate.exists, "the test")
    return ray.get(actor.weights.remote())


class Waiter(raykeep.KeptActor):
    def prefetch(self, me, gate):
        self.ahead = rollout.remote(me, gate)

    def ask(self, other, me):
        return ray.get(other.ask_back.remote(me))

    def ask_back(self, other):
        return ray.get(other.weights.remote())

    def bounce(self, other, me):
        other.bounce.remote(me, other)

    @raykeep.readonly
    def weights(self):
        return 1

    @raykeep.readonly
    def block_saves(self):
        from raykeep.checkpoint.commit import Draft

        Draft.write = lambda *_, **__: threading.Event().wait()


def said(run_dir):
    return "\n".join(each["text"] for each in status(run_dir)["warnings"])


def test_a_ref_whose_task_needs_its_holder_does_not_deadlock_a_save(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir) as run:
        waiter = Waiter.options(name="a", call_timeout=3).remote(), tmp_path / "go"
        for _ in run.steps(1):
            ray.get(waiter[0].prefetch.remote(*waiter))
        assert "no snapshot is taken, as it waits for a, which waits for an ObjectRef" in said(
            run_dir
        )
        threading.Timer(0.5, waiter[1].touch).start()
        assert run.checkpoint()


def test_a_cycle_of_calls_is_named_and_ended(cluster, run_dir, timeouts):
    def job():
        with raykeep.start(run_dir):
            a = Waiter.options(name="a", call_timeout=2, max_restarts=0).remote()
            b = Waiter.options(name="b").remote()
            ray.get([a.weights.remote(), b.weights.remote()])
            ray.get(a.ask.remote(b, a))

    with pytest.raises(raykeep.ActorLost, match="call_timeout is 2 s"):
        job()
    assert "a has been in ask for 1 s and waits for b, while calls of weights wait" in said(run_dir)


def test_a_step_whose_calls_never_end_is_named_and_ended(cluster, run_dir):
    def job():
        with raykeep.start(run_dir) as run:
            a, b = (Waiter.options(name=name, call_timeout=2).remote() for name in "ab")
            for _ in run.steps(1):
                a.bounce.remote(b, a)

    with pytest.raises(
        raykeep.RaykeepError, match=r"end of step 0 still waits for ., which waits for"
    ):
        job()
    assert "the end of step 0 waits for" in said(run_dir)


def test_a_save_that_hangs_is_named_and_its_actor_restarted(cluster, run_dir, tmp_path):
    with raykeep.start(run_dir) as run:
        waiter = Waiter.options(name="a", call_timeout=2).remote()
        for _ in run.steps(1):
            ray.get(waiter.block_saves.remote())
            waiter.ask_back.remote(None)
            assert run.checkpoint()
    assert "a checkpoint waits for a while saving" in said(run_dir)
    assert incidents(run_dir, "doing", "cause") == [("while saving", "hang")]
