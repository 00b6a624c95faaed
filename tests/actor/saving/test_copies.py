"""Copies in the fast tier, with its real holder. The job runs in this process."""

import itertools
import os
import threading
import time
import weakref
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.saving import arena, checkpointer, copier
from raykeep.errors import Diverged
from raykeep.fast_tier import client
from raykeep.fast_tier.client import TierSettings
from raykeep.store import pulse
from raykeep.util import lock
from tests.support.copies import damage, killed_in_a_copy
from tests.support.in_process import Admitted, Killed
from tests.support.tiers import MIB, NO_HEADROOM

RAN, POWERS = [], itertools.cycle(range(40))


class Learner(raykeep.KeptActor):
    """No replay of `train` could match, so only a copy brings its work back."""

    def __init__(self):
        self.base = torch.nn.Linear(1024, 2048).requires_grad_(False)
        self.weights, self.table, self.notes = torch.zeros(MIB), numpy.zeros((MIB // 8, 4)).T, []

    def train(self, seconds=0.0):
        RAN.append("train")
        time.sleep(seconds)
        self.weights.fill_(3.0 ** next(POWERS))
        self.table[2, -1] += 1  # its other segments stay as they are
        return self.weights[0].item()

    def note(self, text):
        RAN.append("note")
        self.notes.append(text)

    @raykeep.readonly
    def look(self):
        return self.weights.unique().tolist(), self.table.sum(), self.notes


@pytest.fixture(params=["memory", "disk"])
def start(request, job_of, monkeypatch, tmp_path):
    """Starts a launch in which each call of `train` is dear."""
    monkeypatch.setattr(copier.Copier, "_is_dear", lambda _, record: record.method == "train")
    monkeypatch.setattr(Admitted, "monitor", NO_HEADROOM if request.param == "disk" else None)
    tier = TierSettings(supervisor_lock=tmp_path / "supervisor")
    RAN.clear()
    supervisor = lock.acquire(tier.supervisor_lock, 1)
    yield lambda cls=Learner: job_of(cls, tier=tier)
    supervisor.release()


def held_mib(job):
    with client.files(job.folder)["actor"] as held:
        return os.fstat(held.fd).st_blocks * 512 / MIB


def test_a_call_is_dear_by_its_time(job_of):
    job = job_of(Learner, tier=TierSettings())
    with patch.object(copier, "_TIMES_A_COPY", 0):  # whose first estimate depends on the machine
        job.call("train", 0.25)
    before = job.call("look")
    assert (job.kill(), job.call("look")) == ("identical", before)


def test_a_recovery_loads_dear_calls_and_replays_cheap_ones(start):
    job = start()
    for step in range(3):
        job.call("train"), job.call("note", step), job.commit(step)
    job.call("train"), job.call("note", "last")
    before = job.call("look")
    RAN.clear()
    assert (job.kill(), job.call("look"), RAN) == ("identical", before, ["note"])
    assert job.recoveries[0][1] == (
        "restored step 3 from the fast tier and replayed 1 call; no step lost"
    )


def test_two_regions_take_turns_and_what_is_frozen_lies_once(start):
    job = start()
    for step in range(8):
        job.call("train"), job.commit(step)
        if step == 4:
            job.kill()
    assert 8 + 2 * 8 <= held_mib(job) < 8 + 2 * 8 + 1


@pytest.mark.parametrize("writes", [0, 3, 8, 9])
def test_a_call_whose_copy_is_cut_off_is_made_again(start, writes):
    job = start()
    job.call("train"), job.call("train")
    before, header = job.call("look"), job.header("train")
    with suppress(Killed), killed_in_a_copy(after=writes):
        job.call("train", header=header)
    RAN.clear()
    assert (job.kill(), RAN) == ("identical", [])
    result = job.call("train", header=header)
    assert job.call("look")[:2] == ([result], before[1] + 1)
    assert (job.kill(), job.call("look")[0], RAN) == ("identical", [result], ["train"])


def test_a_whole_copy_that_the_journal_does_not_name_is_not_loaded(start):
    job = start()
    job.call("train")
    with suppress(Killed), patch("raykeep.store.journal.Journal.append", side_effect=Killed):
        job.call("train", header=(header := job.header("train")))
    job.kill()
    with patch.object(copier.Copier, "_is_dear", lambda *_: False):
        job.call("note", "in its place", header=header._replace(method="note"))
    assert (job.kill(), job.call("look")[1:]) == ("identical", (1, ["in its place"]))


def test_a_restarted_driver_gets_the_last_finished_step_from_the_tier(start):
    job = start()
    job.call("train"), job.call("note", 0), job.commit(0)
    finished = job.call("look")
    for _ in range(3):
        job.call("train")
    RAN.clear()
    job = start()
    assert (job.step, job.resumed.check, job.call("look")) == (1, "identical", finished)
    assert RAN == ["note"]
    job.call("note", 1)
    assert (job.kill(), job.call("look")[1:]) == ("identical", (1, [0, 1]))


class Pure(Learner):
    def train(self):
        RAN.append("train")
        self.weights += torch.rand(())


@pytest.mark.parametrize("fault", [client.end, damage])
def test_without_its_copy_an_actor_replays_and_then_copies_again(start, fault):
    job = start(Pure)
    job.call("train"), job.commit(0), job.call("train")
    before = job.call("look")
    fault(job.folder)
    RAN.clear()
    replayed = ["train"] * (1 if fault is damage else 2)  # the copy before is still sound
    assert (job.kill(), job.call("look"), RAN) == ("identical", before, replayed)
    assert ("passed over the fast tier" in job.recoveries[0][1]) == (fault is damage)
    job.call("train")
    assert (job.kill(), RAN) == ("identical", [*replayed, "train"])


def test_a_holder_that_ends_during_a_copy_costs_nothing(start):
    job, write, ended = start(), arena.Draft._write, []

    def end_and_write(draft, data, at):
        ended.append(ended or client.end(job.folder))
        write(draft, data, at)

    job.call("train")
    with patch.object(arena.Draft, "_write", end_and_write):
        result = job.call("train")
    assert (job.kill(), job.call("look")[0]) == ("identical", [result])


def test_an_impure_call_is_still_found_once_the_tier_is_gone(start):
    (job := start()).call("train")
    client.end(job.folder)
    with pytest.raises(Diverged, match="after train is replayed, weights differs"):
        job.kill()


def test_a_checkpoint_is_written_from_the_copy_while_training_goes_on(start, monkeypatch):
    job, go, write = start(), threading.Event(), checkpointer.Checkpointer._write
    job.call("train")
    finished, saves = job.call("look"), job.process.services.checkpointer
    monkeypatch.setattr(checkpointer.Checkpointer, "_write", lambda *a: go.wait(60) and write(*a))
    monkeypatch.setattr(job.committer, "_snapshot_is_due", lambda results: True)
    monkeypatch.setattr(job.process, "finish_any_save", lambda: None)
    job.commit(0)
    for _ in range(4):
        job.call("train")
    assert job.process.services.checkpointer.is_saving()
    go.set()
    saves.wait()
    client.end(job.folder)  # as after a power cut
    job = start()
    assert (job.step, job.resumed.check, job.call("look")) == (1, "identical", finished)


def test_damage_in_the_tier_reaches_no_checkpoint(start, monkeypatch):
    job = start()
    job.call("train")
    damage(job.folder)
    monkeypatch.setattr(job.committer, "_snapshot_is_due", lambda results: True)
    job.commit(0)
    assert "fast tier is damaged" in str(job.process.services.checkpointer.error)
    job.call("train"), job.commit(1)
    finished = job.call("look")
    client.end(job.folder)
    job = start()
    assert (job.step, job.call("look")) == (2, finished)


class Replacing(raykeep.KeptActor):
    def train(self):
        self.weights = torch.zeros(MIB)
        RAN.append(weakref.ref(self.weights))


def test_a_copy_holds_on_to_no_tensor(start):
    job = start(Replacing)
    job.call("train"), job.call("train"), job.call("train")
    assert [each() is None for each in RAN] == [True, True, False]


def test_a_copy_that_gets_on_starts_the_calls_clock_again(start, monkeypatch):
    monkeypatch.setattr(pulse, "_RENEWED_AFTER", -1.0)
    job, write, seen = start(), arena.Draft._write, []
    (path,) = job.launch.watch.path.glob("*.pulse")

    def look_and_write(draft, data, at):
        seen.append(pulse.read_pulse(path))
        write(draft, data, at)

    with patch.object(arena.Draft, "_write", look_and_write):
        job.call("train")
    assert seen[0].since < seen[-1].since
    assert {each.thread for each in seen} == {threading.get_native_id()}


class InTwoCalls(raykeep.KeptActor):
    def __init__(self):
        self.weight = torch.ones(3, requires_grad=True)

    def train(self, is_backward):
        RAN.append("train")
        if is_backward:
            self.loss.backward()
        else:
            self.loss = self.weight.square().sum()
        return self.weight.grad


def test_no_copy_comes_between_a_forward_and_its_backward(start):
    job = start(InTwoCalls)
    job.call("train", False)
    assert (job.kill(), job.call("train", True).tolist()) == ("identical", [2, 2, 2])
    RAN.clear()
    # Where torch does not show that a graph is freed, no copy is made while the loss is held.
    replayed = [] if hasattr(torch._C._autograd.SavedTensor, "data") else ["train", "train"]
    assert (job.kill(), RAN) == ("identical", replayed)


class InTwoHalves(raykeep.KeptActor):
    """`apply` needs something of the `train` before it that no capture holds."""

    transient = ("batch", "box")

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.scaler = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu")
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.batch, self.box = None, SimpleNamespace(size=0.0)

    def train(self, through):
        RAN.append("train")
        loss = self.model(torch.ones(4)).sum()
        (self.scaler.scale(loss) if through == "scaler" else loss).backward()
        if through == "transient":
            self.batch = [2.0]
        elif through == "the inside of a transient":
            self.box.size = 2.0
        elif through == "mode":
            self.optimizer.step(), self.optimizer.zero_grad(), self.model.eval()

    def apply(self, through):
        self.scaler.step(self.optimizer) if through == "scaler" else self.optimizer.step()
        if through == "scaler":
            self.scaler.update()
        self.model.bias.data += sum(self.batch or []) + self.box.size + self.model.training
        self.optimizer.zero_grad(), self.model.train()
        self.batch, self.box.size = None, 0.0

    @raykeep.readonly
    def look(self):
        return [each.tolist() for each in self.model.parameters()]


class WithItsOwnState(InTwoHalves):
    def state_dict(self):
        return self.model.state_dict(), self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state[0]), self.optimizer.load_state_dict(state[1])


@pytest.mark.parametrize("start", ["memory"], indirect=True)
@pytest.mark.parametrize(
    ("cls", "through", "dies_before", "replayed"),
    [
        (WithItsOwnState, "gradients", "apply", 0),
        (WithItsOwnState, "mode", "apply", 0),
        (InTwoHalves, "scaler", "apply", 1),
        (InTwoHalves, "transient", "apply", 1),
        (InTwoHalves, "the inside of a transient", "train", 1),
    ],
)
def test_what_one_call_leaves_for_the_next_is_not_lost(start, cls, through, dies_before, replayed):
    job, twin = start(cls), cls()
    for step in range(3):
        for method in ("train", "apply"):
            if (step, method) == (1, dies_before):
                RAN.clear()
                assert (job.kill(), len(RAN)) == ("identical", replayed)
            job.call(method, through), getattr(twin, method)(through)
        job.commit(step)
    RAN.clear()
    assert (job.kill(), RAN, job.call("look")) == ("identical", [], twin.look())


def test_with_no_room_anywhere_it_saves_at_each_step_that_hides_the_save(start, monkeypatch):
    monkeypatch.setattr(client.Space, "reserve", lambda *_: None)
    monkeypatch.setattr("raykeep.rules.save_interval._LEAST_REPLAY", 1e-9)
    monkeypatch.setattr("raykeep.rules.save_interval._HIDDEN", 0)
    job = start()
    for step in range(3):
        job.call("train"), job.commit(step)
        RAN.clear()
        assert (job.kill(), RAN) == ("identical", [])
