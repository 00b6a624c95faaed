"""Kept actors that call each other."""

import pytest
import ray

import raykeep
from tests.support.actors import Tally
from tests.support.runs import incidents, kill_actor

pytestmark = pytest.mark.usefixtures("cluster")


class Relay(raykeep.KeptActor):
    transient = ("faults",)

    def __init__(self, faults, tally):
        self.faults = faults
        self.tally = tally
        self.heard = [ray.get(tally.note.remote("relay", "hello"))]
        self.ahead = None

    def ask(self, n):
        self.heard.append(ray.get(self.tally.note.remote("relay", n)))
        self.faults.trip(f"asked-{n}")
        self.heard.append(len(ray.get(self.tally.digest.remote())[-1]["relay"]))

    def tell(self, n):
        self.tally.note.remote("relay", n)
        self.faults.trip(f"told-{n}")

    def pipeline(self, n):
        if self.ahead is not None:
            self.heard.append(ray.get(self.ahead))
        self.ahead = self.tally.note.remote("relay", n)

    def catch(self):
        try:
            ray.get(self.tally.note.remote())
        except TypeError:
            self.heard.append("caught")

    @raykeep.readonly
    def report(self, n):
        count = ray.get(self.tally.note.remote("relay", n))
        self.faults.trip(f"reported-{n}")
        return count

    @raykeep.readonly
    async def peek(self):
        return (await self.tally.digest.remote())[-1]["relay"]

    @raykeep.readonly
    def all_heard(self):
        return self.heard


METHODS = ["ask", "tell", "pipeline", "report"]


def conversation(run_dir, faults, kills=(), steps=4):
    with raykeep.start(run_dir) as run:
        tally = Tally.options(name="tally").remote(faults)
        relay = Relay.options(name="relay").remote(faults, tally)
        for step in run.steps(steps):
            for n, method in enumerate(METHODS * 2, step * 8):
                getattr(relay, method).remote(n)
            ray.get(relay.catch.remote())
            if step == 1:
                run.checkpoint()
            for name in [name for at, name in kills if at == step]:
                kill_actor(run_dir, name)
        relay.tell.remote("last")
        return ray.get([relay.peek.remote(), relay.all_heard.remote()])


def test_no_death_of_either_actor_repeats_a_call(tmp_path, faults):
    calm = conversation(tmp_path / "calm", faults)
    assert calm[0] == ["hello", *range(32), "last"]
    for point in ("asked-4", "told-9", "reported-19", "in-note-relay-21", "asked-28"):
        faults.arm(point)
    kills = [(0, "relay"), (2, "tally"), (2, "relay")]
    assert conversation(tmp_path / "killed", faults, kills) == calm
    assert faults.armed() == []
    assert {*incidents(tmp_path / "killed", "check")} == {"identical"}

    conversation(tmp_path / "resumed", faults, steps=3)
    assert conversation(tmp_path / "resumed", faults, [(3, "relay")]) == calm


@ray.remote(num_cpus=0)
def asking(relay, values):
    return ray.get([relay.ask.remote(n) for n in values])


def test_the_call_in_flight_runs_first_after_a_death(run_dir, faults):
    """Otherwise another caller's call would take over its numbers, and be dropped as a repeat."""
    for n in (3, 104, 12, 115):
        faults.arm(f"asked-{n}")
    with raykeep.start(run_dir):
        tally = Tally.remote(faults)
        relay = Relay.remote(faults, tally)
        ray.get([asking.remote(relay, range(20)), asking.remote(relay, range(100, 120))])
        seen = ray.get(relay.peek.remote())[1:]
    assert sorted(seen, key=lambda n: n >= 100) == [*range(20), *range(100, 120)]
    assert faults.armed() == []


@ray.remote(num_cpus=0)
class Plain:
    def __init__(self, name):
        self._name = name

    def name(self):
        return self._name


class Holder(raykeep.KeptActor):
    def __init__(self, plain):
        self.plain = plain

    @raykeep.readonly
    def whose(self):
        return ray.get(self.plain.name.remote())


def test_a_plain_actor_given_to_init_is_each_launchs_own(run_dir):
    for launch in (1, 2):
        with raykeep.start(run_dir) as run:
            holder = Holder.options(name="holder").remote(Plain.remote(launch))
            for _ in run.steps(launch):
                kill_actor(run_dir, "holder")
            assert ray.get(holder.whose.remote()) == launch
