"""Actors with no names never get each other's state."""

import pytest
import ray

import raykeep
from raykeep.actor.process import given
from raykeep.change.whole import describe_value
from raykeep.checkpoint.scanner import Scanner
from raykeep.driver.actors.names import Names
from raykeep.driver.actors.unnamed import require_certain
from raykeep.errors import Refused
from raykeep.store.mark import Mark


def resume(then, now, parent=None):
    """Each list has the settings of one launch's actors, in the order of their creation."""

    def created(settings, names):
        found = {}
        for count, each in enumerate(settings, 1):
            child = parent and f"{parent}.Expert" + f"-{count}" * (count > 1)
            names.add(name := names.choose(None, "Expert", child), name)
            found[name] = given.hashes("__init__", describe_value("it", each, Scanner(1 << 22)))
        return found

    old = created(then, Names(None))
    mark = Mark(1, dict.fromkeys(old, 1), list(old), {}, [], 0)
    new = created(now, names := Names(mark))
    require_certain(names, mark, {n: given.ArgumentHashes(old[n], new[n]) for n in old if n in new})


@pytest.mark.parametrize("parent", [None, "router"])
@pytest.mark.parametrize(
    ("then", "now"),
    [
        (["code"], ["chat", "code"]),
        (["code", "maths"], ["code", "chat", "maths"]),
        (["code", "maths"], ["maths"]),
        (["code", "maths"], ["maths", "code"]),
        (["code", "maths"], ["chat", "code"]),
        (["code", "maths"], ["chat", "law"]),
        ([(0, "code"), (1, "maths")], [(0, "maths"), (1, "code")]),
        ([("code", 0.1), ("maths", 0.1)], [("maths", 0.2), ("code", 0.2)]),
    ],
)
def test_what_is_not_certain_is_refused(then, now, parent):
    with pytest.raises(Refused, match=r"state of another.*options\(name='(router\.)?Expert'\)"):
        resume(then, now, parent)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (["code"], ["chat"]),
        (["code"], ["code", "chat"]),
        ([("code", 0.1), ("maths", 0.2)], [("code", 0.2), ("maths", 0.2)]),
        ([("code", 0.1), ("maths", 0.1)], [("code", 0.2), ("maths", 0.2)]),
        ([("code", 8001), ("maths", 8002)], [("code", 9001), ("maths", 9002)]),
        ([0.1, 0.1], [0.2, 0.2]),
    ],
)
def test_a_plain_change_goes_on(then, now):
    assert resume(then, now) is None


class Expert(raykeep.KeptActor):
    @raykeep.setup
    def specialise(self, task):
        self.task, self.learnt = task, []

    def train(self):
        self.learnt.append(self.task)
        return self.learnt


def test_the_names_that_the_refusal_gives_put_each_state_right(cluster, run_dir):
    def launch(steps, **names):
        with raykeep.start(run_dir) as run:
            experts = [Expert.options(name=name).remote() for name in names.values()]
            ray.get([each.specialise.remote(t) for each, t in zip(experts, names, strict=True)])
            for _ in run.steps(steps, progress=False):
                learnt = ray.get([each.train.remote() for each in experts])
        return learnt

    launch(1, code=None)
    with pytest.raises(Refused, match=r"they were 1, now 2.*the run's own are Expert$"):
        launch(2, chat=None, code=None)
    assert launch(2, chat="chat", code="Expert") == [["chat"], ["code", "code"]]
