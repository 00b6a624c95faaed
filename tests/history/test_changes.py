"""A run goes on with other settings only on purpose, and they then take effect."""

import pytest
import ray
import torch

import raykeep
from raykeep import RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.driver.steps import commit
from tests.support.runs import metrics, status
from tests.support.steered import decay, train, warm_up


def changes(run_dir):
    return [(each["step"], each["old"], each["new"]) for each in status(run_dir)["changes"]]


@pytest.mark.parametrize(("schedule", "shape"), [("decay", decay), ("warm-up", warm_up)])
def test_a_new_rate_takes_effect_where_its_schedule_is(cluster, run_dir, schedule, shape):
    fit = {"schedule": schedule}
    train(run_dir, 3, fit=fit)
    with pytest.raises(RaykeepError, match=r"rate was 0.1 and is now 0.4.*--allow-change"):
        train(run_dir, 5, rate=0.4, fit=fit)
    train(run_dir, 5, rate=0.4, fit=fit, allow_change=True)
    expected = [(0.1 if step < 3 else 0.4) * shape(step) for step in range(5)]
    assert [row["rate"] for row in metrics(run_dir)] == pytest.approx(expected)
    assert changes(run_dir) == [(3, {"rate": 0.1}, {"rate": 0.4})]


def test_a_rollback_undoes_a_later_change(cluster, run_dir):
    train(run_dir, 2, snapshots=Snapshots(every=2))
    with pytest.raises(RaykeepError, match="cannot take that change"):
        train(run_dir, 4, rate=0.4, allow_change=["other.*"])
    train(run_dir, 4, rate=0.4, allow_change=["rate"])
    assert main(["rollback", str(run_dir), "--step", "2"]) == 0
    assert changes(run_dir) == []
    with pytest.raises(RaykeepError, match=r"rate was 0\.1"):
        train(run_dir, 4, rate=0.4)
    train(run_dir, 3)
    assert [row["rate"] for row in metrics(run_dir)] == [0.1] * 3


class Cut(Exception):
    pass


def test_new_settings_never_compute_a_finished_step_again(cluster, run_dir, monkeypatch):
    """The effect is one of rounding, which a recovery's check would let pass."""
    due = lambda committer, _: committer._last.step == 1  # noqa: E731
    monkeypatch.setattr(commit.StepCommitter, "_snapshot_is_due", due)

    class Scaled(raykeep.KeptActor):
        transient = ("scale",)

        def __init__(self, scale):
            self.scale, self.model = scale, torch.nn.Linear(2, 2, bias=False)
            self.model.weight.data.fill_(1.0)

        def train(self):
            self.model.weight.data *= self.scale

    def job(scale, cut_at=None, **options):
        with raykeep.start(run_dir, config={"scale": scale}, **options) as run:
            actor = Scaled.options(name="scaled").remote(scale)
            for step in run.steps(5, progress=False):
                if step == cut_at:
                    raise Cut
                ray.get(actor.train.remote())
                run.log(scale=scale)

    with pytest.raises(Cut):
        job(1.5, cut_at=4)
    job(1.5000002, allow_change=True)
    assert [row["scale"] for row in metrics(run_dir)] == [1.5, 1.5, *[1.5000002] * 3]
    assert changes(run_dir)[0][0] == 2
    (warning,) = status(run_dir)["warnings"]
    assert "the new settings must not compute finished steps again" in warning["text"]


SETTINGS = {"rate": 0.1, "width": 2}


def test_a_setting_that_is_no_argument_takes_effect_or_is_refused(cluster, run_dir):
    def job(steps, **settings):
        class Reads(raykeep.KeptActor):
            def __init__(self):
                self.weight = torch.zeros(settings["width"])
                self.rate = settings["rate"]

            def rate_now(self):
                self.weight += 1
                return self.rate

        own = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=settings["rate"])
        with raykeep.start(run_dir, config=settings, allow_change=True) as run:
            actor, _ = Reads.options(name="reads").remote(), run.keep("own", own)
            for _ in run.steps(steps, progress=False):
                run.log(rates=[ray.get(actor.rate_now.remote()), own.param_groups[0]["lr"]])

    job(1, **SETTINGS)
    with pytest.raises(RaykeepError, match="would drop the new width: weight is now built"):
        job(2, **SETTINGS | {"width": 3})
    assert changes(run_dir) == []
    job(2, **SETTINGS | {"rate": 0.3})
    assert [row["rates"] for row in metrics(run_dir)] == [[0.1, 0.1], [0.3, 0.3]]
