"""What the probe's samples say of a call, tick by tick."""

import os
import socket
import threading

import pytest

from raykeep.probe import watched_process
from raykeep.probe.client import ProcessInfo
from raykeep.store.pulse import PulseWriter
from tests.support.faults import wait_for


@pytest.fixture
def watched(tmp_path):
    """This process, in a call whose call_timeout is 100 s."""
    pulse = PulseWriter(tmp_path / "pulse")
    pulse.begin("c/1", "in train", None)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        info = ProcessInfo("a", "", str(tmp_path / "pulse"), "", call_timeout=100)
        process = watched_process.WatchedProcess(os.getpid(), info, ours)
        process.exit_watch.close()
        sample(process)
        yield process
    pulse.close()


def sample(watched, tick=1.0):
    return watched.sample([os.getpid()], tick, 0, [], 1)


def test_stacks_that_are_slow_to_read_stall_nothing(monkeypatch, watched):
    answer = threading.Event()
    monkeypatch.setattr(watched_process, "stacks_of", lambda *_: answer.wait() and "in train")
    assert sample(watched, 100).stacks == ""
    answer.set()
    assert wait_for(lambda: sample(watched).stacks, "the stacks") == "in train"


def test_a_rank_whose_answer_is_late_is_not_taken_for_one_that_holds_the_gil(watched):
    assert sample(watched, 2).collectives is None
    watched.on_reply({"collectives": 8})
    assert [sample(watched).collectives for _ in range(6)] == [8, 8, 8, 8, 8, None]
