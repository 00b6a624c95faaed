"""The skeleton of an older checkpoint restores as it did under the version that wrote it."""

from types import SimpleNamespace

import pytest

from raykeep.calls.serialization import pack, unpack
from raykeep.state import rebuilding
from raykeep.state.live_objects import LiveObjects
from raykeep.upgrades.actor_checkpoint import FORMAT


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def job():
    class Base:
        count = 0

    class Actor(Base):
        pass

    loaded = SimpleNamespace(live_objects=LiveObjects(hold=False), resized=False)
    with rebuilding.current(rebuilding.Restoring(Actor(), loaded)) as restoring:
        yield restoring


def upgraded(version, *stored):
    _, skeleton = FORMAT.upgrade(({"setups": {}, "latest": {}}, pack(stored)), version, None)
    return unpack(skeleton)


def test_the_class_attributes_of_version_5_go_to_the_class_that_has_them(job):
    stored = upgraded(5, False, {}, [], [], {}, {}, {"count": 3})
    assert stored == (False, {}, [], [], {}, {}, {}, None, {})
    assert type(job.actor).__base__.count == 3


def test_version_6_keeps_its_variables(job):
    stored = upgraded(6, True, 1, [], [], {}, {}, {}, {"a:b": 2}, "left out", {"rng": 3})
    assert stored == (True, 1, [], [], {}, {}, {"a:b": 2}, "left out", {"rng": 3})


def test_version_1_removes_the_public_attributes_that_it_does_not_list(job):
    vars(job.actor).update(kept=0, listed=0, gone=0, _private=0)
    members = {"kept": 1}, ["kept", "listed"], []
    call = Call(rebuilding.set_attributes, (Call(rebuilding.the_actor, ()), (members, None)))
    upgraded(1, False, call, [], [])
    assert vars(job.actor) == {"kept": 1, "listed": 0, "_private": 0}


def test_version_1_has_only_the_state_dict_of_an_object(job):
    call = Call(rebuilding.set_own_state, (Call(rebuilding.the_actor, ()), ("state",)))
    upgraded(1, False, call, [], [])
    assert job.own_states == [(job.actor, "state", None)]
