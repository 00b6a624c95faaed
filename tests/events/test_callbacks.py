"""Callbacks hear of every event in order, and cannot harm the run."""

import os
import sys
import threading

import pytest

import raykeep
from tests.support.faults import wait_for
from tests.support.runs import kill_actor, metrics, status
from tests.support.steered import train


class Recorder(raykeep.Callback):
    def __init__(self):
        self.heard = []

    def on_start(self, run):
        self.heard.append(("start", run.config))

    def on_resume(self, step):
        self.heard.append(("resume", step))

    def on_step(self, step, metrics):
        self.heard.append(("step", {"step": step, **metrics}))

    def on_incident(self, incident):
        self.heard.append(("incident", incident["actor"], incident["cause"]))

    def on_warning(self, warning):
        self.heard.append(("warning", warning["kind"]))

    def on_end(self, status):
        self.heard.append(("end", status["state"], status["step"]))

    def of(self, kind):
        return [each[1:] for each in self.heard if each[0] == kind]


class Raises(raykeep.Callback):
    def on_step(self, step, metrics):
        metrics.clear()
        raise ValueError("no good, token=hunter22")

    def on_warning(self, warning):
        sys.exit(3)


class Hangs(raykeep.Callback):
    def __init__(self):
        self.released, self.calls = threading.Event(), 0

    def on_step(self, step, metrics):
        self.calls += 1
        self.released.wait()


class Crashes(raykeep.Callback):
    own_process = True

    def on_step(self, step, metrics):
        os._exit(9)


def test_one_hears_of_everything_whatever_the_others_do(cluster, run_dir, tmp_path, timeouts):
    timeouts(callback=0.5, last_events=3)
    first, hangs, second = Recorder(), Hangs(), Recorder()

    def disturb(run, step):
        if step == 1:
            kill_actor(run_dir, "fit")
            wait_for(lambda: len(first.of("warning")) == 4, "a report of each")

    train(run_dir, 3, callbacks=[Raises(), hangs, Crashes(), first], each_step=disturb)
    hangs.released.set()
    texts = sorted(each["text"] for each in status(run_dir)["warnings"])
    assert [text.removeprefix("the callback ") for text in texts] == [
        "Crashes has lost its process, with exit status 9",
        "Hangs has been in on_step for over 0.5 s; the run does not wait",
        "Hangs was still busy in on_step at the end, and is left behind",
        "Raises failed in on_step: ValueError: no good, token=[hidden]",
        "Raises failed in on_warning: SystemExit: 3",
    ]
    with pytest.raises(ZeroDivisionError):
        train(run_dir, 9, callbacks=[second], each_step=lambda _, step: 1 / (5 - step))
    assert [row for each in (first, second) for (row,) in each.of("step")] == metrics(run_dir)
    assert (first.heard[0], first.heard[-1]) == (("start", {"rate": 0.1}), ("end", "finished", 3))
    assert (first.of("incident"), first.of("resume")) == ([("fit", "killed")], [])
    assert [each[0] for each in second.heard] == ["start", "resume", "step", "step", "end"]
    assert (second.of("resume"), second.of("end"), hangs.calls) == ([(3,)], [("failed", 5)], 1)
    assert train(run_dir, 6) == train(tmp_path / "calm", 6)
