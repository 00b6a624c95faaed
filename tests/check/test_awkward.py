"""Whatever a step changes comes back or is refused, and the walker sees what the capture misses."""

import copy
import importlib
import re
import sys
import textwrap

import pytest
import torch

from raykeep import RaykeepError
from raykeep.check import members
from raykeep.state import (
    hooks,
    left_out,
    object_packer,
    rebuilding,
    scopes,
    sharing,
    surroundings,
)
from raykeep.state.capture import Unsaveable
from raykeep.state.signatures import signature
from tests.support import awkward
from tests.support.fresh import FreshJob, imported_anew
from tests.support.oracle import differences

MODULES, STEPS = [awkward.__name__], 7


def undisturbed(name, modules=MODULES):
    actor = getattr(imported_anew(modules[0]), name)()
    return actor, [copy.deepcopy(actor.step()) for _ in range(STEPS)]


def disturbed(run_dir, name, modules=MODULES):
    """It dies after a checkpoint, and with a call to replay. Then the job stops and resumes."""
    results = []
    for steps in (range(5), range(5, STEPS)):
        with FreshJob(run_dir, modules, name) as job:
            assert job.begin() == steps[0]
            assert job.resumed is None or job.resumed.check == "identical"
            for step in steps:
                if step == 2:
                    job.actors.save(job.actors.names)
                if step in (2, 4):
                    assert job.kill() == "identical", job.recoveries
                results.append(job.call("step"))
                job.commit(step)
            job.committer.end_on_a_snapshot()
            actor = job.actor
    return actor, results


@pytest.mark.parametrize("name", awkward.KEPT)
def test_it_ends_as_the_undisturbed_actor(run_dir, name):
    plain, wanted = undisturbed(name)
    recovered, results = disturbed(run_dir, name)
    assert results == wanted
    assert differences(recovered, plain) == []


def take_four_steps(job):
    job.begin()
    for step in range(4):
        job.call("step"), job.commit(step)


def refusal(run_dir, name, modules=MODULES):
    with FreshJob(run_dir, modules, name) as job, pytest.raises(Unsaveable) as found:
        take_four_steps(job)
    return str(found.value)


@pytest.mark.parametrize(("name", "path"), awkward.REFUSED.items())
def test_it_is_refused_by_its_path_with_a_line_that_works(run_dir, tmp_path, write, name, path):
    message = refusal(run_dir, name)
    assert f"{path}." in f"{message.split()[0]}.", message
    line = re.search("`(.*)`", message)[1]
    write(mended=f"from {MODULES[0]} import *\nclass Mended({name}):\n    {line}")
    with FreshJob(tmp_path / "mended", ["mended", *MODULES], "Mended") as job:
        take_four_steps(job)
        job.actors.save(job.actors.names)
        assert job.kill() == "identical"


def nothing(*_, **__):
    return {}


def without(kind):
    plain_kind = sharing._plain_kind
    return lambda *a, **k: None if (found := plain_kind(*a, **k)) and found.name == kind else found


def no_scope_for(test):
    add = scopes.Scopes._add
    return lambda self, holder, label: [] if test(holder, label) else add(self, holder, label)


def only_the_top(self, live_object, name, member):
    return name == "_modules"


RULES = {
    "variables": ("Globals", surroundings.Surroundings, "kept", nothing),
    "contents of variables": ("Globals", surroundings._Signer, "__call__", lambda *_: SAME),
    "classes": (
        *("ClassAttributes", scopes.Scopes, "_add"),
        no_scope_for(lambda holder, _: isinstance(holder, type)),
    ),
    "defaults": ("DefaultsAndClosures", scopes, "_defaults_of", nothing),
    "closures": ("DefaultsAndClosures", scopes, "cells_of", nothing),
    "bound methods": ("Hooks", scopes.Scopes, "_add", no_scope_for(lambda _, e: "<bound>" in e)),
    "partials": ("Hooks", scopes.Scopes, "_add", no_scope_for(lambda _, e: "<partial>" in e)),
    "late hooks": ("LateHook", hooks, "changes", nothing),
    "a shared __dict__": ("SharedDict", object_packer, "shared_dict_name", lambda _: None),
    "shared generators": ("SharedWithATransient", sharing, "_plain_kind", without("GENERATOR")),
    "shared containers": ("SharedWithATransient", sharing, "_plain_kind", without("CONTAINER")),
    "left out by a helper": ("LeftOutByAHelper", left_out.AsBuilt, "notice", nothing),
    "left out by the actor": ("LeftOutByTheActor", left_out.AsBuilt, "notice", nothing),
    "dropped by pickle": ("DroppedByPickle", sharing, "dropped_by_pickle", nothing),
    "gradients": ("Training", object_packer, "autograd_of", lambda t: (t.requires_grad, None)),
    "a module's members": ("Training", object_packer.ObjectPacker, "_is_state", only_the_top),
    "setting attributes": ("Training", rebuilding.Restoring, "set", nothing),
}
SAME = surroundings.Signature(0, 0, False)


@pytest.mark.parametrize("rule", RULES)
def test_with_a_rule_of_the_capture_switched_off_the_walker_refuses(run_dir, monkeypatch, rule):
    name, *where = RULES[rule]
    monkeypatch.setattr(*where)
    assert re.search("would not bring that back|no longer share it", refusal(run_dir, name))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes modules of the user's."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(**sources):
        for name, text in sources.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        names.update(sources)
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


IMPORTS_LATE = """
import raykeep
class Actor(raykeep.KeptActor):
    def step(self):
        import rewards
        rewards.calls += 1
        return rewards.calls, rewards.weight
"""


def test_a_module_that_a_call_imports_keeps_its_changes_and_takes_an_edit(run_dir, write):
    write(main=IMPORTS_LATE, rewards="calls, weight = 0, 1")
    assert disturbed(run_dir, "Actor", ["main", "rewards"])[1] == [(n + 1, 1) for n in range(STEPS)]
    write(rewards="calls, weight = 0, 2")
    with FreshJob(run_dir, ["main", "rewards"], "Actor") as job:
        job.begin()
        assert job.call("step") == (STEPS + 1, 2)


def test_a_second_object_in_one_process_starts_from_the_module_as_it_was(run_dir, write):
    source = """
    import random, raykeep
    rng, seen = random.Random(0), []
    class Actor(raykeep.KeptActor):
        def step(self):
            seen.append(rng.random())
            return seen
    """
    write(main=source)
    with FreshJob(run_dir, ["main"], "Actor") as job:
        job.begin()
        first = job.call("step")
        user_object = job.process._server._user_object
        user_object.reset()
        assert sys.modules["main"].Actor().step() == first


def test_backward_through_a_graph_that_a_restore_has_lost_is_an_error(run_dir, write):
    source = """
    import raykeep, torch
    class Actor(raykeep.KeptActor):
        def __init__(self):
            self.weight, self.loss = torch.ones(1, requires_grad=True), 0
        def add(self):
            self.loss = self.loss + self.weight.square().sum()
            return self.loss.item()
        def backward(self):
            self.loss.backward()
    """
    write(main=source)
    with FreshJob(run_dir, ["main"], "Actor") as job:
        job.begin()
        job.call("add"), job.actors.save(job.actors.names), job.kill()
        assert job.call("add") == 2
        with pytest.raises(RaykeepError, match="no checkpoint holds an autograd graph"):
            job.call("backward")


def test_a_look_at_a_tensor_leaves_its_memory_resizable():
    tensor = torch.ones(8)
    assert members.of_tensor(tensor).own != members.of_tensor(torch.zeros(8)).own
    assert signature(tensor, (), {}) != signature(torch.zeros(8), (), {})
    assert tensor.untyped_storage().resizable()
