"""A run goes on with other settings only on purpose, and they then take effect."""

import pytest
import ray
import torch

import raykeep
from raykeep import RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.driver.steps import commit
from raykeep.util.source_hash import source_hash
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


def test_an_edit_of_reward_code_counts_and_one_of_its_layout_does_not(tmp_path, monkeypatch):
    reward, helper = tmp_path / "reward.py", tmp_path / "judges/exact.py"
    helper.parent.mkdir()
    helper.write_text("LIMIT = 0\n")
    reward.write_text("import json\nfrom judges import exact\ndef f(x):\n    return x\n")
    first = source_hash([str(reward)])
    assert first.split()[0] == "reward.py"
    text = "# é\r\nimport json\r\nfrom judges import exact\r\n\r\ndef f( x ):\r\n\treturn x"
    reward.write_bytes(text.encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    assert source_hash([str(reward)]) == source_hash(["reward"]) == first
    helper.write_text("LIMIT = 0.0\n")
    assert source_hash([str(reward)]) != first
    seen = set()
    for text in ("def f(:", "if a:\n b\n c", "if a:\n b\nc", "x = " + "1 + " * 400 + "1"):
        reward.write_text(text)
        seen.add(source_hash([str(reward)]))
    assert len(seen) == 4
