"""An actor takes a change in what no call has changed, or through `on_change`, or refuses it."""

import random
import shutil
import time
import uuid
from dataclasses import dataclass
from datetime import datetime
from unittest.mock import patch

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.hosts.lifecycle import ActorLifecycle
from raykeep.actor.running.executor import CallExecutor
from raykeep.change import merge
from raykeep.change.values import NewSettings, changed_so_far
from raykeep.errors import Diverged, Refused
from raykeep.store.lineage import Change
from tests.support.in_process import PlannedExit
from tests.support.local_job import LocalJob


class Base(raykeep.KeptActor):
    def step(self):
        pass

    @raykeep.readonly
    def look(self):
        return {n: v.tolist() if hasattr(v, "tolist") else v for n, v in vars(self).items()}


def launch(run_dir, cls, *args, config=None, setups=()):
    """Takes one step, with a death before it and one after it. Returns what the actor holds."""
    with LocalJob(run_dir, cls, *args, config=config) as job:
        for setup in setups:
            job.call(*setup)
        step = job.begin()
        before = job.call("look")
        assert (job.kill(), job.call("look")) == ("identical", before)
        job.call("step")
        job.commit(step)
        after = job.call("look")
        assert (job.kill(), job.call("look")) == ("identical", after)
        return after


class Derived(Base):
    def __init__(self, weight):
        self.per_sample, self.name, self.coefficient = weight / 4, f"w{weight}", 0.1
        self.scales = torch.full((100_000,), 1.0)
        self.scales[7] = weight  # which no sample shows
        self.table = numpy.arange(int(weight * 10))

    def step(self):
        self.coefficient *= 2


def test_what_no_call_has_changed_takes_each_new_value(run_dir):
    for step, weight in enumerate([0.2, 0.1, 0.5]):
        found = launch(run_dir, Derived, weight)
        assert (found["per_sample"], found["name"]) == (weight / 4, f"w{weight}")
        assert found["scales"][7] == pytest.approx(weight)
        assert found["table"] == list(range(int(weight * 10)))
        assert found["coefficient"] == 0.2 * 2**step


@dataclass
class Row:
    answer: int


class Task(Base):
    transient = ("reader",)

    def __init__(self, rows, drops=False):
        self.rows, self.drops, self.reader = rows, drops, iter(rows)

    def step(self):
        if self.drops:
            self.rows[500] = None

    @raykeep.readonly
    def look(self):
        return self.rows[3], self.reader.__reduce__()[1][0] is self.rows


@pytest.mark.parametrize("row", [lambda n: {"answer": n}, Row], ids=["dicts", "objects"])
def test_one_corrected_row_of_many_is_taken(run_dir, row):
    rows = list(map(row, range(1000)))
    launch(run_dir, Task, [*rows[:3], row(-1), *rows[4:]])
    assert launch(run_dir, Task, rows) == (row(3), True)


def test_corrected_rows_do_not_replace_those_that_a_call_has_edited(run_dir):
    rows = [{"answer": n} for n in range(1000)]
    launch(run_dir, Task, rows, True)
    with pytest.raises(Refused, match="argument rows of __init__: rows is now built differently"):
        launch(run_dir, Task, [*rows[:3], {}, *rows[4:]], True)
    assert launch(run_dir, Task, rows, True)[0] == {"answer": 3}


class Applying(Base):
    def __init__(self, function, dtype):
        self.function, self.dtype = function, dtype


def test_another_function_or_dtype_is_a_change(run_dir):
    launch(run_dir, Applying, min, torch.float32)
    assert launch(run_dir, Applying, max, torch.float32)["function"] is max
    assert launch(run_dir, Applying, max, torch.bfloat16)["dtype"] is torch.bfloat16


class History(Base):
    def __init__(self, rate):
        self.rates = [rate]

    def step(self):
        self.rates.append(0)


def test_a_list_that_has_grown_is_not_rewritten(run_dir):
    launch(run_dir, History, 1)
    with pytest.raises(Refused, match=r"rates\.0 is now built differently, and the run has"):
        launch(run_dir, History, 2)


@dataclass
class Options:
    start: float


class Adaptive(Base):
    def __init__(self, options, copied):
        self.value, self.copied, self.scaled = options.start, copied, copied * 10
        self.moments, self.changes = torch.full((1000,), options.start), []

    def step(self):
        self.value += 1
        self.moments += 1


class Following(Adaptive):
    def on_change(self, old, new):
        factor = new["options"].start / old["options"].start
        self.value *= factor
        self.moments *= factor
        self.scaled *= new["copied"] / old["copied"]
        self.changes.append((old["optim"]["lr"], new["optim.lr"], new["steady"], random.random()))


def follow(run_dir, start, copied=1, lr=0.1, cls=Following):
    config = {"optim": {"lr": lr}, "steady": 7}
    return launch(run_dir, cls, Options(start), copied, config=config)


def test_a_refusal_names_the_line_that_then_takes_the_change(run_dir, monkeypatch):
    follow(run_dir, 1.0, cls=Adaptive)
    with pytest.raises(Refused) as refusal:
        follow(run_dir, 3.0, cls=Adaptive)
    assert "the argument options of __init__: moments, value is now built" in str(refusal.value)
    assert "give Adaptive a method `def on_change(self, old, new):`" in str(refusal.value)
    monkeypatch.setattr(Adaptive, "on_change", Following.on_change, raising=False)
    found = follow(run_dir, 3.0, cls=Adaptive)
    assert (found["value"], found["moments"][-1]) == (7, 7)


def test_on_change_runs_once_for_each_change_and_before_the_merge(run_dir):
    follow(run_dir, 1.0)
    assert follow(run_dir, 1.0)["changes"] == []
    follow(run_dir, 1.0, lr=0.2)
    follow(run_dir, 1.0, copied=2, lr=0.2)
    found = follow(run_dir, 1.0, copied=2, lr=0.2)
    assert [each[:3] for each in found["changes"]] == [(0.1, 0.2, 7), (0.2, 0.2, 7)]
    assert (found["copied"], found["scaled"], found["value"]) == (2, 20, 6)


def test_a_change_with_no_finished_step_is_undone(run_dir):
    follow(run_dir, 1.0)
    with LocalJob(run_dir, Following, Options(5.0), 1, config={"optim.lr": 9, "steady": 7}) as job:
        job.begin()
        assert job.call("look")["value"] == 10
    found = follow(run_dir, 1.0)
    assert (found["value"], found["changes"]) == (3, [])


def test_a_death_before_the_change_is_saved_takes_it_again(run_dir):
    follow(run_dir, 1.0)
    save, deaths = ActorLifecycle._save_or_raise, [PlannedExit]

    def die_once(*args):
        if deaths:
            raise deaths.pop()
        save(*args)

    with patch.object(ActorLifecycle, "_save_or_raise", die_once):
        found = follow(run_dir, 2.0)
    assert (deaths, found["value"], len(found["changes"])) == ([], 5, 1)


def test_no_recovery_replays_its_way_past_a_change(run_dir):
    follow(run_dir, 1.0)
    with LocalJob(run_dir, Following, Options(2.0), 1, config={"optim.lr": 1, "steady": 7}) as job:
        job.begin()
        history = job.folder.actor("actor").history
        shutil.rmtree(history.checkpoint(max(history.checkpoints())))
        with pytest.raises(Diverged, match="from before a change of settings"):
            job.kill()


class Failing(Adaptive):
    def on_change(self, old, new):
        self.value = new["misspelt"]


def test_an_error_in_on_change_loses_nothing(run_dir):
    follow(run_dir, 1.0)
    with pytest.raises(Refused, match=r"actor: on_change raised KeyError\('misspelt'\)"):
        follow(run_dir, 2.0, cls=Failing)
    assert follow(run_dir, 1.0)["value"] == 3


BY_CHANCE = {
    "uuid": lambda: uuid.uuid4().hex[:8],
    "time": lambda: time.time(),
    "datetime": lambda: datetime.now().isoformat(),
    "numpy": lambda: numpy.random.default_rng().normal(size=100),
    "python": lambda: random.Random().random(),
}


class Unrepeatable(Base):
    transient = ("url",)

    def __init__(self, kind, rate):
        self.own, self.rate = BY_CHANCE[kind](), rate

    @raykeep.setup
    def connect(self, url):
        self.url = url


class Declared(Unrepeatable):
    def on_change(self, old, new):
        self.rate = new["rate"]


@pytest.mark.parametrize("kind", BY_CHANCE)
def test_what_differs_at_every_build_is_never_swapped(run_dir, kind):
    first = launch(run_dir, Unrepeatable, kind, 0.1)
    with pytest.raises(Refused, match=r"rate of __init__: own, rate is now .* may be by chance"):
        launch(run_dir, Unrepeatable, kind, 0.5)
    assert launch(run_dir, Unrepeatable, kind, 0.1) == first
    assert launch(run_dir, Declared, kind, 0.5) == first | {"rate": 0.5}


def test_a_later_setup_call_is_not_blamed_for_what_was_built_before_it(run_dir):
    first = launch(run_dir, Unrepeatable, "uuid", 0.1, setups=[("connect", "a")])
    found = launch(run_dir, Unrepeatable, "uuid", 0.1, setups=[("connect", "b")])
    assert found == first | {"url": "b"}


class Frozen(Base):
    def __init__(self, rate, unused):
        torch.rand(unused)
        self.projection, self.rate = torch.rand(100), rate


def test_an_unseeded_tensor_stays_and_the_new_value_is_taken(run_dir):
    first = launch(run_dir, Frozen, 0.1, 0)
    assert launch(run_dir, Frozen, 0.5, 0) == first | {"rate": 0.5}
    with pytest.raises(Refused, match=r"projection is now .* by chance"):
        launch(run_dir, Frozen, 0.5, 3)


def test_no_more_than_a_bounded_size_is_set_aside(run_dir, monkeypatch):
    monkeypatch.setattr(merge, "_MOST_BYTES", 1000)
    launch(run_dir, Derived, 0.1)
    with pytest.raises(Refused, match="scales is now built differently, and is too large"):
        launch(run_dir, Derived, 0.2)


class Counted(Base):
    def __init__(self, path, rate):
        self.limit = 2 * rate
        with path.open("a") as file:
            file.write("built\n")


def test_a_change_builds_the_actor_once(run_dir, tmp_path):
    for rate in (1, 2):
        with LocalJob(run_dir, Counted, tmp_path / "builds", rate) as job:
            job.commit(job.begin())
    assert (tmp_path / "builds").read_text().count("built") == 2


@pytest.fixture
def as_the_last_release():
    """Within it, a setup call's record has samples of its arguments and of the state, no more."""
    journal = CallExecutor._journal_call

    def without_notes(executor, record, *args, **kwargs):
        record.built = None
        journal(executor, record, *args, **kwargs)

    return patch.object(CallExecutor, "_journal_call", without_notes)


def test_an_older_run_takes_small_values_and_gives_them_to_on_change(run_dir, as_the_last_release):
    class Older(Base):
        def __init__(self, settings):
            self.limit, self.seen = 2 * settings["half"], None

        def on_change(self, old, new):
            self.seen = old["settings"], new["settings"]

    with as_the_last_release:
        launch(run_dir, Older, {"half": 1})
    assert launch(run_dir, Older, {"half": 2}) == {"limit": 4, "seen": ({"half": 1}, {"half": 2})}


def test_an_older_run_does_not_drop_corrected_rows(run_dir, as_the_last_release):
    rows = [{"answer": n} for n in range(1000)]
    corrected = [*rows[:3], {}, *rows[4:]]
    with as_the_last_release:
        launch(run_dir, Task, rows)
    with pytest.raises(Refused, match="rows is not as it is now built, and the release"):
        launch(run_dir, Task, corrected)
    launch(run_dir, Task, rows)
    assert launch(run_dir, Task, corrected)[0] == {}


def test_an_actor_that_a_launch_has_not_created_takes_that_launchs_change_later():
    changes = [Change(1, 0.0, {"lr": 1, "gone": 0}, {"lr": 2}), Change(2, 0.0, {}, {"new": 3})]
    settings = NewSettings({"lr": 2, "new": 3}, changes, had=2)
    assert settings.in_words() == []
    assert settings.since(changed_so_far({"lr": 2}, changes[:1])).old == {"lr": 2}
    assert settings.since({}).old == {"lr": 1, "gone": 0}


coefficients = {}


class WithAGlobal(Base):
    def __init__(self, start, unused):
        coefficients["kl"] = start

    def step(self):
        coefficients["kl"] *= 2

    @raykeep.readonly
    def look(self):
        return coefficients["kl"]


def test_a_global_that_calls_have_changed_does_not_drop_a_change(run_dir):
    assert [launch(run_dir, WithAGlobal, 1, unused) for unused in (0, 1)] == [2, 4]
    with pytest.raises(Refused, match=r"argument start of __init__: .*coefficients is now built"):
        launch(run_dir, WithAGlobal, 5, 1)
