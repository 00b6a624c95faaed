"""A state that would not load is refused when it appears, and the trial changes nothing."""

import random
import threading

import numpy
import pytest
import torch

from raykeep.state.capture import Unsaveable
from raykeep.state.live_objects import LiveObjects
from raykeep.state.proof import prove


def proved(actor, later=lambda: None):
    (live_objects := LiveObjects(hold=False)).add_new(actor, {}, {})
    later()
    return prove(actor, live_objects, 1 << 22, is_rank=False)[0]


class Holder:
    def __init__(self, **parts):
        vars(self).update(parts)


class ByRank:
    """As a ZeRO optimizer: it saves one rank's state, and loads from a list of all."""

    def __init__(self, size):
        self.partition = torch.zeros(size)

    def state_dict(self):
        return {"partition": self.partition}

    def load_state_dict(self, states):
        self.partition.copy_(states[1]["partition"])


@pytest.mark.parametrize("size", [4, 1 << 22])
def test_an_object_that_cannot_load_its_own_state_is_named(size):
    with pytest.raises(
        Unsaveable, match=r"Holder\.parts\.zero could not be restored.*KeyError\(1\)"
    ):
        proved(Holder(parts={"zero": ByRank(size)}))
    with pytest.raises(Unsaveable, match=r"ByRank\.load_state_dict raises KeyError\(1\)"):
        proved(ByRank(size))


class TwoArguments(Exception):
    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")


def test_a_value_that_pickles_and_does_not_unpickle_is_named():
    with pytest.raises(
        Unsaveable, match=r"Holder\.errors\.last: loading it again raises TypeError"
    ):
        proved(Holder(errors={"last": TwoArguments(1, "no")}))


class Rough:
    """Its load is right only for a new object, and reaches outside it."""

    def __init__(self, file):
        self.small, self.large, self.array = torch.ones(3), torch.ones(1 << 22), numpy.ones(1 << 20)
        self.model, self.items = torch.nn.Linear(1000, 1000), [1]
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.file, self.lock = file, threading.Lock()

    def state_dict(self):
        return {
            "items": self.items,
            **{n: getattr(self, n).state_dict() for n in ("model", "optimizer")},
        }

    def load_state_dict(self, state):
        with self.lock:
            self.items.extend(state["items"])
            self.small.zero_(), self.large.zero_(), self.array.fill(0), random.random()
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.file.write("loaded")


def test_the_trial_harms_nothing_and_copies_no_large_tensor(tmp_path, monkeypatch):
    cloned, clone = [], torch.UntypedStorage.clone
    monkeypatch.setattr(
        torch.UntypedStorage, "clone", lambda s: cloned.append(s.nbytes()) or clone(s)
    )
    with (tmp_path / "log").open("w") as file:
        rough = Rough(file)
        rough.model(torch.ones(1000)).sum().backward()
        rough.optimizer.step()
        before = random.getstate()
        proved(Holder(rough=rough))
    assert (rough.items, random.getstate(), (tmp_path / "log").read_text()) == ([1], before, "")
    assert all(each.all() for each in (rough.small, rough.large, rough.array))
    assert 0 < sum(cloned) < 1 << 20


class Temporary:
    def __init__(self, path):
        self.path = path

    def __del__(self):
        self.path.unlink(missing_ok=True)


def test_a_trial_copy_does_not_clean_up_after_the_original(tmp_path):
    (path := tmp_path / "scratch").touch()
    actor = Holder()
    proved(actor, lambda: setattr(actor, "scratch", Temporary(path)))
    assert path.exists()
