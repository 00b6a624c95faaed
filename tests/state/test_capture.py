"""What a checkpoint of an actor's attributes brings back. No Ray: only capture and restore."""

import collections
import copy
import threading

import numpy
import pytest
import torch

from raykeep.errors import RaykeepError
from raykeep.state.capture import Unsaveable
from tests.support.states import assert_same


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(5, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.scratch += 1
        return self.head(self.norm(self.embed(x))) * self.calls * self.scratch.clone()


class Learner:
    transient = ("lock", "alias")

    def __init__(self):
        self.model = Tied()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 / (n + 1))
        self.lock = threading.Lock()
        self.alias = self.model.embed.weight

    def backward(self):
        self.model(torch.arange(5)).float().square().mean().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()


def assert_they_go_on_alike(old, new):
    for actor in (old, new):
        actor.step()
        actor.step()
    assert_same(dict(new.model.state_dict()), dict(old.model.state_dict()))


def test_training_goes_on_exactly_with_gradients_waiting(revive):
    addresses = []
    old, new = revive(
        Learner,
        lambda actor: (actor.step(), actor.step(), actor.backward()),
        before_restore=lambda new: addresses.append(new.alias.data_ptr()),
    )
    assert new.model.head.weight is new.model.embed.weight is new.alias
    assert [new.alias.data_ptr()] == addresses
    assert_they_go_on_alike(old, new)


def swap_optimizer(actor):
    actor.optimizer = torch.optim.SGD(actor.model.parameters(), lr=0.01, momentum=0.9)
    actor.schedule = torch.optim.lr_scheduler.StepLR(actor.optimizer, 1)


def replace_layer(actor):
    actor.model.head = torch.nn.Linear(4, 3)
    actor.optimizer.add_param_group({"params": actor.model.head.parameters(), "initial_lr": 0.1})
    actor.schedule = torch.optim.lr_scheduler.StepLR(actor.optimizer, 1)


@pytest.mark.parametrize(
    "change",
    [
        swap_optimizer,
        replace_layer,
        lambda actor: actor.model.eval(),
        lambda actor: actor.model.norm.requires_grad_(False),
        lambda actor: actor.model.to(torch.bfloat16),
    ],
)
def test_what_a_call_did_to_the_model_is_kept(revive, change):
    assert_they_go_on_alike(*revive(Learner, lambda actor: (change(actor), actor.step())))


def test_a_restore_undoes_what_was_done_since(revive):
    def dirty(new):
        new.step()
        new.backward()
        new.extra = 1

    old, new = revive(Learner, lambda actor: None, before_restore=dirty)
    assert not hasattr(new, "extra")
    assert_they_go_on_alike(old, new)


def test_a_model_made_later_comes_back_with_its_ties(revive):
    old, new = revive(Learner, lambda actor: setattr(actor, "ema", copy.deepcopy(actor.model)))
    assert new.ema.head.weight is new.ema.embed.weight is not new.alias
    assert isinstance(new.ema.head.weight, torch.nn.Parameter)
    assert_same(dict(new.ema.state_dict()), dict(old.ema.state_dict()))


class Data:
    __slots__ = ("__dict__", "slot")

    def __init__(self):
        self.array = numpy.zeros(10)
        self.shared = torch.from_numpy(self.array)
        self.a, self.b = torch.randn(2), torch.randn(2)
        self.doomed = 1
        self.generators = torch.Generator(), numpy.random.default_rng()


def test_plain_data_and_its_aliases_come_back(revive):
    def change(actor):
        actor.array += 1
        actor.a, actor.b = actor.b, actor.a
        del actor.doomed
        actor.slot = collections.deque([1], maxlen=3)
        actor.same = {"queue": actor.slot, "owner": actor}
        actor.big = numpy.asfortranarray(numpy.random.default_rng(0).random((200, 100)))
        actor.column = actor.big[::-1, 3]
        actor.flat = torch.arange(12.0)
        actor.window = actor.flat.view(3, 4).T[1:]
        actor.as_numpy = actor.flat[2:].numpy()
        actor.odd = [torch.empty(0, 2), torch.eye(2).to_sparse(), numpy.array([None]), actor.a * 2]

    old, new = revive(Data, change)
    assert not hasattr(new, "doomed")
    assert new.same["queue"] is new.slot == old.slot
    assert new.same["owner"] is new
    assert_same(new.odd.pop(1).to_dense(), old.odd.pop(1).to_dense())
    for actor in (old, new):
        actor.array += 1
        actor.big += 1
        actor.flat += 1
        actor.draws = torch.rand(2, generator=actor.generators[0]), actor.generators[1].random()
    for name in ("shared", "a", "b", "big", "column", "window", "as_numpy", "odd", "draws"):
        assert_same(getattr(new, name), getattr(old, name), name)


class Cursor:
    def __init__(self):
        self.at, self.lock = 0, threading.Lock()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Nested:
    transient = ("engine",)

    def __init__(self):
        self.parts = {"cursors": [Cursor()]}
        self.engine = threading.Lock()
        self.user = collections.UserDict(engine=self.engine)


def test_an_object_with_a_state_dict_is_restored_through_it(revive):
    _, new = revive(Nested, lambda actor: setattr(actor.parts["cursors"][0], "at", 7))
    assert new.parts["cursors"][0].at == 7
    assert new.user["engine"] is new.engine


class OwnState(Learner):
    transient = ()

    def state_dict(self):
        parts = ("model", "optimizer", "schedule")
        extra = self.model.calls, self.model.scratch
        return {name: getattr(self, name).state_dict() for name in parts} | {"extra": extra}

    def load_state_dict(self, state):
        assert state["model"]["embed.weight"].data_ptr() == self.alias.data_ptr()
        self.model.calls, self.model.scratch = state.pop("extra")
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)


def test_a_class_with_its_own_state_dict_loads_without_a_second_copy(revive):
    assert_they_go_on_alike(*revive(OwnState, Learner.step))


def test_an_attribute_that_cannot_be_saved_is_named(revive):
    with pytest.raises(Unsaveable, match=r"Learner\.batches cannot be .*'batches.open' to Learner"):
        revive(Learner, lambda actor: setattr(actor, "batches", {"open": (n for n in range(3))}))


def test_changed_code_keeps_its_new_attributes_and_is_told_of_lost_ones(revive):
    class Later(Learner):
        def __init__(self):
            super().__init__()
            self.added = "new"

    assert revive(Learner, Learner.step, into=Later)[1].added == "new"
    with pytest.raises(RaykeepError, match="holds model, which __init__"):
        revive(Learner, Learner.step, into=Data)


def test_a_module_keeps_what_only_new_code_builds_and_loses_what_was_added_since(revive):
    class Later(Learner):
        def __init__(self):
            super().__init__()
            self.model.built = "new"

    def add(actor):
        actor.model.added = "since"

    _, new = revive(Learner, Learner.step, into=Later, before_restore=add)
    assert (new.model.built, hasattr(new.model, "added")) == ("new", False)
