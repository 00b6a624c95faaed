import copy
import random

import numpy
import pytest
import torch

from raykeep.drill.faults import Injection
from raykeep.drill.folder import differing
from raykeep.drill.rounds import judged
from raykeep.drill.schedule import KINDS, Fault, schedule
from raykeep.state.full_hashes import fingerprints_of
from raykeep.store.incidents import Incident


def test_a_seed_gives_one_schedule_with_every_kind():
    faults = schedule(7, 14, 40, ["a", "b"], KINDS)
    assert (
        faults == schedule(7, 14, 40, ["a", "b"], KINDS) != schedule(8, 14, 40, ["a", "b"], KINDS)
    )
    assert {each.kind for each in faults} == KINDS.keys()
    assert [each.step for each in schedule(7, 99, 4, ["a"], ["kill"])] == [1, 2, 3]


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ([("a", "crash")], "right"),
        ([("a", "unknown")], "undecided"),
        ([("a", "killed")], "wrong"),
        ([("b", "crash")], "wrong"),
        ([("a", "crash"), ("a", "crash")], "wrong"),
        ([], "wrong"),
    ],
)
def test_a_diagnosis_is_held_against_the_truth(said, verdict):
    incidents = [Incident(name, 1, 0, 0.0, 0, 1, "", cause, "", [], "") for name, cause in said]
    result = judged(Fault("segfault", 1, 0.5, ["a"]), Injection("crash", {"a"}), incidents, None)
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("cause", "failure", "verdict"),
    [
        ("disk_full", "disk_full", "right"),
        ("error", "error", "wrong"),
        ("disk_full", None, "wrong"),
    ],
)
def test_a_script_may_stop_for_a_full_disk_if_it_says_so(cause, failure, verdict):
    fault, full = (
        Fault("disk_full", 1, 0.5, ["driver"]),
        Injection("disk_full", {"driver"}, least=0),
    )
    incident = Incident("the job", 1, 0, 0.0, 0, 1, "", cause, "", [], "")
    assert judged(fault, full, [incident], failure).verdict == verdict


@pytest.mark.parametrize(
    ("kind", "done", "verdict"),
    [
        ("lost_tier", "restored step 2 and replayed 3 calls", "right"),
        ("lost_tier", "restored step 3 from the fast tier", "wrong"),
        ("damaged_tier", "restored step 2; passed over the fast tier: it is damaged", "right"),
        ("damaged_tier", "restored step 3 and replayed 0 calls", "skipped"),
    ],
)
def test_a_recovery_is_held_against_the_fault_of_the_fast_tier(kind, done, verdict):
    incident = Incident("a", 1, 0, 0.0, 0, 1, "", "killed", "", [], "", done=done)
    result = judged(Fault(kind, 1, 0.5, ["a"]), Injection("killed", {"a"}), [incident], None)
    assert (result.verdict, done in result.note) == (verdict, True)


class Box:
    def __init__(self):
        self.itself, self.values = self, [1.0]


def state():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    others = {"box": Box(), "array": numpy.zeros((2, 3)).T, "set": {"a", "b"}}
    generators = {"python": random.Random(), "numpy": numpy.random.default_rng()}
    return {"model": model, "optimizer": optimizer, **others, **generators}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda s: s["model"][0].weight.data.add_(1), "model.0.weight"),
        (lambda s: s["model"][0].bias.grad.add_(1), "model.0.bias"),
        (lambda s: s["model"][1].num_batches_tracked.add_(1), "model.1.num_batches_tracked"),
        (lambda s: s["model"][1].eval(), "model.1.training"),
        (lambda s: s["optimizer"].param_groups[0].update(lr=1), "optimizer"),
        (lambda s: s["box"].values.append(1), "box"),
        (lambda s: s["array"].fill(1), "array"),
        (lambda s: s["set"].add("c"), "set"),
        (lambda s: s["python"].random(), "python"),
        (lambda s: s["numpy"].random(), "numpy"),
        (lambda s: s.update(new=None), "new"),
    ],
)
def test_a_change_of_state_is_found_and_a_copy_is_none(change, name):
    before = fingerprints_of(values := state())
    assert None not in before.values()
    copied = copy.deepcopy({key: v for key, v in values.items() if key != "model"})
    assert differing(before, fingerprints_of(values | copied)) == []
    change(values)
    assert differing(before, fingerprints_of(values)) == [name]
