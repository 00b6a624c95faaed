"""The driver's kept objects take a change by the same rules as actors do."""

import random
import time
import uuid
from unittest.mock import patch

import numpy
import pytest
import torch

import raykeep
from raykeep.cli.main import main
from raykeep.driver.steps import commit
from raykeep.driver.variables.loop_state import Held
from raykeep.errors import Refused
from tests.support.local_job import LocalJob
from tests.support.local_run import local_run


class Idle(raykeep.KeptActor):
    pass


class Plain:
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self):
        pass


def launch(run_dir, build, step=lambda kept: kept.step(), **config):
    """Takes one step, and returns the kept object."""
    with LocalJob(run_dir, Idle, config=config) as job:
        random.seed()  # as in a new process
        torch.seed()
        job.claim.chance.start()
        kept = build(**config)
        number = job.begin(kept=kept)
        step(kept)
        job.commit(number)
        job.committer.end_on_a_snapshot()
        return kept


class Penalty(Plain):
    def __init__(self, weight, first=0.1):
        self.per_sample, self.coefficient = weight / 4, first

    def step(self):
        self.coefficient *= 2


def test_a_derived_value_is_taken_and_an_equal_one_left_alone(run_dir):
    for step, weight in enumerate([0.2, 0.1, 0.5]):
        found = launch(run_dir, Penalty, weight=weight)
        assert (found.per_sample, found.coefficient) == (weight / 4, 0.2 * 2**step)


class Following(Penalty):
    def on_change(self, old, new):
        self.coefficient *= new["first"] / old["first"]


def test_what_the_loop_has_changed_needs_on_change(run_dir):
    launch(run_dir, Penalty, weight=1, first=1)
    with pytest.raises(
        Refused, match=r"new first: kept\.coefficient is now.*give Penalty a method"
    ):
        launch(run_dir, Penalty, weight=1, first=3)
    assert vars(launch(run_dir, Following, weight=2, first=3)) == {
        "per_sample": 0.5,
        "coefficient": 12,
    }
    assert launch(run_dir, Following, weight=2, first=3).coefficient == 24


def test_a_fork_from_before_a_change_takes_its_own(run_dir, tmp_path):
    launch(run_dir, Following, weight=1, first=1)
    launch(run_dir, Following, weight=2, first=3)
    assert main(["fork", str(run_dir), str(tmp_path / "fork"), "--step", "1"]) == 0
    found = launch(tmp_path / "fork", Following, weight=4, first=5)
    assert (found.per_sample, found.coefficient) == (1, 20)


class Sampler(Plain):
    def __init__(self, rate):
        self.order = random.sample(range(50), 50)


def shuffled_outside(rate):
    (kept := Plain()).order = torch.randperm(50).tolist()
    return kept


@pytest.mark.parametrize(
    "build",
    [Sampler, shuffled_outside, lambda rate: Held(uuid.uuid4()), lambda rate: Held(time.time())],
)
def test_what_differs_at_every_build_is_never_swapped(run_dir, build):
    first = launch(run_dir, build, id, rate=1).state_dict()
    with pytest.raises(Refused, match="may be by chance"):
        launch(run_dir, build, id, rate=2)
    assert launch(run_dir, build, id, rate=1).state_dict() == first


def train(model):
    for each in model.parameters():
        each.data += 1


def test_an_unseeded_model_keeps_its_training(run_dir):
    def build(rate, width=2):
        return torch.nn.Linear(2, width)

    first = launch(run_dir, build, train, rate=1, width=2).weight
    assert launch(run_dir, build, train, rate=2, width=2).weight.equal(first + 1)
    with pytest.raises(Refused, match=r"cannot take the new width: kept\.weight"):
        launch(run_dir, build, train, rate=2, width=3)


def test_a_seeded_model_that_is_built_differently_is_refused(run_dir):
    def build(scale):
        torch.manual_seed(0)
        (model := torch.nn.Linear(2, 2)).weight.data *= scale
        return model

    launch(run_dir, build, train, scale=1)
    with pytest.raises(Refused, match=r"new scale: kept\.weight is now built differently"):
        launch(run_dir, build, train, scale=2)


def test_an_older_run_takes_a_change_after_one_step(run_dir):
    with patch.object(commit, "as_built", lambda kept: {}):
        launch(run_dir, Penalty, weight=1)
    with pytest.raises(Refused, match="Resume for one step with the old settings"):
        launch(run_dir, Penalty, weight=2)
    launch(run_dir, Penalty, weight=1)
    assert vars(launch(run_dir, Penalty, weight=2)) == {"per_sample": 0.5, "coefficient": 0.8}


def test_a_generator_and_a_container_are_given_a_function(run_dir):
    def draw(steps, seed, **hook):
        with local_run(run_dir, {"seed": seed}) as run:
            generator = run.keep("rng", numpy.random.default_rng(seed), **hook)
            limits = run.keep("limits", {"most": 2 * seed, "used": 0})
            for _ in run.steps(steps, progress=False):
                limits["used"] += 1
                drawn = generator.random()
        return drawn, limits

    draw(1, 1)
    with pytest.raises(Refused, match=r"write `run.keep\('rng', \.\.\., on_change=f\)`"):
        draw(2, 2)
    second = numpy.random.default_rng(1).random(2)[1]
    assert draw(2, 2, on_change=lambda old, new: None) == (second, {"most": 4, "used": 2})
