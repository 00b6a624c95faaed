"""What a call has wrapped with `torch.compile`, or unwrapped, comes back as the call left it."""

import threading

import pytest
import torch
from torch import nn

import raykeep
from raykeep.state.compiled import wrapping_of
from tests.support.local_job import LocalJob

ONES = torch.ones(2)


def doubling(graph, _):
    """A backend whose results tell compiled code from the original."""
    return lambda *inputs: [2 * each for each in graph(*inputs)]


def compiled(original):
    return torch.compile(original, backend=doubling)


def squash(x):
    return x.sin() + 1


def scaling(by):
    return lambda x: x * by


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)

    def forward(self, x):
        return self.inner(x).cos()


class Learner(raykeep.KeptActor):
    def __init__(self, built, later):
        torch.manual_seed(0)
        self.model, self.function, self.parts = Net(), squash, {"head": [Net()]}
        self.scale = scaling(torch.full((2,), 3.0))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.later = later
        CHANGES[built](self)

    def change(self):
        CHANGES[self.later](self)

    def train(self):
        loss = self.scale(self.function(self.parts["head"][0](self.model(ONES)))).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def new_compiled_in_place(actor):
    actor.parts["head"][0] = Net()
    actor.parts["head"][0].compile(backend=doubling)


def with_a_hook(actor):
    actor.model = compiled(actor.model)
    actor.model.register_forward_hook(lambda module, inputs, output: output + 1)


def with_a_lock(actor):
    lock = threading.Lock()
    actor.model = torch.compile(actor.model, backend=lambda graph, _: lock and graph)


CHANGES = {
    "nothing": lambda a: None,
    "wrap": lambda a: setattr(a, "model", compiled(a.model)),
    "unwrap": lambda a: setattr(a, "model", a.model._orig_mod),
    "rewrap": lambda a: setattr(a, "model", torch.compile(a.model._orig_mod, backend="eager")),
    "wrap child": lambda a: setattr(a.model, "inner", compiled(a.model.inner)),
    "unwrap child": lambda a: setattr(a.model, "inner", a.model.inner._orig_mod),
    "wrap item": lambda a: a.parts["head"].append(compiled(a.parts["head"].pop())),
    "wrap new": lambda a: a.parts.update(head=[compiled(Net())]),
    "wrap and hook": with_a_hook,
    "in place": lambda a: a.model.compile(backend=doubling),
    "in place again": lambda a: a.model.compile(backend="eager"),
    "in place undone": lambda a: delattr(a.model, "_compiled_call_impl"),
    "in place new": new_compiled_in_place,
    "forward": lambda a: setattr(a.model, "forward", compiled(a.model.forward)),
    "forward undone": lambda a: delattr(a.model, "forward"),
    "function": lambda a: setattr(a, "function", compiled(a.function)),
    "function undone": lambda a: setattr(a, "function", a.function.__wrapped__),
    "closure": lambda a: setattr(a, "scale", compiled(a.scale)),
    "disable": lambda a: setattr(a.model, "inner", torch.compiler.disable(a.model.inner)),
    "disable function": lambda a: setattr(a, "function", torch.compiler.disable(a.function)),
    "with a lock": with_a_lock,
}
LATE = "wrap", "wrap child", "wrap item", "wrap new", "wrap and hook", "in place", "in place new"
LATE += "forward", "function", "closure", "disable function"
CASES = [("nothing", each) for each in LATE] + [
    ("wrap", "nothing"),
    ("wrap", "unwrap"),
    ("wrap", "rewrap"),
    ("wrap", "disable"),
    ("wrap child", "unwrap child"),
    ("in place", "nothing"),
    ("in place", "in place again"),
    ("in place", "in place undone"),
    ("forward", "forward undone"),
    ("function", "nothing"),
    ("function", "function undone"),
]


def losses(path, built, later, kills):
    torch.compiler.reset()
    with LocalJob(path, Learner, built, later) as job:
        job.begin()
        found = []
        for step in range(2):
            if step == 0:
                job.call("change")
            found.append(job.call("train"))
            assert job.actors.save(job.actors.names)
            job.commit(step)
            if kills:
                assert job.kill() == "identical"
        return [*found, job.call("train")]


@pytest.mark.parametrize(("built", "later"), CASES)
def test_a_recovery_runs_the_same_code_on_the_same_weights(tmp_path, built, later):
    expected = losses(tmp_path / "undisturbed", built, later, kills=False)
    assert losses(tmp_path / "killed", built, later, kills=True) == expected


def test_a_backend_that_cannot_be_saved_is_refused_by_name(tmp_path):
    with pytest.raises(raykeep.RaykeepError, match=r"Learner\.model cannot be saved"):
        losses(tmp_path, "nothing", "with a lock", kills=False)


class Whole(Net):
    """An actor that is a module itself."""


def test_the_options_of_a_compilation_are_kept(revive):
    def change(actor):
        actor.inner = torch.compile(actor.inner, backend="eager", dynamic=False)

    _, new = revive(Whole, change, compare=True)
    options = wrapping_of(new.inner).options
    assert (options["dynamic"]) is False


def test_an_actor_that_has_compiled_itself_is_compiled_again(revive):
    old, new = revive(Whole, lambda actor: actor.compile(backend=doubling), compare=True)
    assert torch.equal(new(ONES), old(ONES))
    assert torch.equal(new(ONES), 2 * new.forward(ONES))
