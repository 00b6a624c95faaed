"""Whatever is stuck says what it waits for, and `call_timeout` ends the wait."""

import re
import threading

import pytest
import ray

import raykeep
from raykeep.actor.process.waits import ReportedWaits
from tests.support.faults import hold_saves, wait_for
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

    def ask_at_gate(self, other, gate):
        gate.with_suffix(".asked").touch()
        return ray.get(other.pass_gate.remote(gate))

    def pass_gate(self, gate):
        wait_for(gate.exists, "the test")

    def bounce(self, other, me):
        other.bounce.remote(me, other)

    @raykeep.readonly
    def weights(self):
        return 1

    @raykeep.readonly
    def hold_saves(self, folder):
        hold_saves(folder)


def said(run_dir):
    return "\n".join(each["text"] for each in status(run_dir)["warnings"])


def open_once_said(gate, run_dir, pattern):
    """Open a gate once there is one more such warning, or after the wait for that has failed."""
    before = len(re.findall(pattern, said(run_dir)))

    def watch():
        try:
            wait_for(lambda: len(re.findall(pattern, said(run_dir))) > before, pattern)
        finally:
            gate.touch()

    threading.Thread(target=watch, daemon=True).start()


def test_a_wait_is_reported_once_and_another_when_it_lasts_twice_as_long():
    reported = ReportedWaits()

    def said_at(kind, seconds):
        wait = object()
        return [each for each in range(10, seconds + 1, 10) if reported.is_news(kind, wait, each)]

    assert said_at("save", 30) == [10]
    assert said_at("save", 30) == said_at("save", 50) == []
    assert said_at("resume", 10) == [10]
    assert said_at("save", 1000) == [60]


def test_a_slow_save_does_not_silence_a_later_one(cluster, run_dir, tmp_path, timeouts):
    timeouts(overdue=0.3)
    text = "a checkpoint waits for a while saving"
    with raykeep.start(run_dir) as run:
        waiter = Waiter.options(name="a").remote()
        for step in run.steps(2):
            ray.get(waiter.pass_gate.remote(tmp_path))
            (folder := tmp_path / f"step-{step}").mkdir()
            ray.get(waiter.hold_saves.remote(folder))
            open_once_said(folder / "go", run_dir, text)
            assert run.checkpoint()
    assert said(run_dir).count(text) == 2


def test_a_slow_reply_does_not_silence_a_later_one(cluster, run_dir, tmp_path, timeouts):
    timeouts(overdue=0.3)
    pattern = r"a has been in ask_at_gate for [\d.]+ s and waits for b, while calls of weights"
    with raykeep.start(run_dir) as run:
        a, b = (Waiter.options(name=name).remote() for name in "ab")
        for step in run.steps(2):
            open_once_said(gate := tmp_path / f"go-{step}", run_dir, pattern)
            asked = a.ask_at_gate.remote(b, gate)
            ray.get([asked, rollout.remote(a, gate.with_suffix(".asked"))])
    assert len(re.findall(pattern, said(run_dir))) == 2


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
            ray.get(waiter.hold_saves.remote(tmp_path))
            waiter.ask_back.remote(None)
            assert run.checkpoint()
    assert "a checkpoint waits for a while saving" in said(run_dir)
    assert incidents(run_dir, "doing", "cause") == [("while saving", "hang")]
