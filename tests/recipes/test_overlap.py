"""GRPO with rollouts a step ahead, or beside the policy on its GPU, under kills."""

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.rollout import Rollout
from raykeep.store.pulse import read_pulse
from tests.support.faults import Faults
from tests.support.grpo import train_here, weights
from tests.support.runs import Job, actor_status, incidents, kill_actor, metrics, status
from tests.support.tiny_model import tiny_overrides

pytestmark = pytest.mark.timeout(600)
HOOKED = "-m", "tests.support.hooked", "grpo"


def on(device, tiny_model, *more):
    roles = ("policy", "reference", "rollout") if device == "cpu" else ()
    return [*tiny_overrides(tiny_model), *(f"{each}.num_gpus=0" for each in roles), *more]


@pytest.mark.parametrize("mode", ["training.overlap=true", "rollout.colocate=true"])
@pytest.mark.long
def test_kills_and_a_resume_change_nothing(cluster, tiny_model, tmp_path, run_dir, device, mode):
    overrides = on(device, tiny_model, mode, "steps=9", "training.bf16=true")
    train_here("grpo", f"run_dir={(calm := tmp_path / 'calm')}", *overrides)
    holds = {n: Faults(f"{run_dir}-faults").of(0).folder / f"hold-{n}" for n in (3, 5, 7)}
    for hold in holds.values():
        hold.touch()
    command = *HOOKED, f"run_dir={run_dir}", *overrides
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        for (step, hold), victim in zip(holds.items(), ("policy", "rollout", None), strict=True):
            job.until(lambda n=step: status(run_dir)["step"] == n - 1, f"step {step}")
            job.kill_everything() if victim is None else kill_actor(run_dir, victim)
            hold.unlink()
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        job.finish()
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))
    assert incidents(run_dir, "actor", "check")[:2] == [
        ("policy", "identical"),
        ("rollout", "identical"),
    ]
    assert status(run_dir)["warnings"] == []


@pytest.mark.long
def test_rollouts_are_a_step_ahead_and_do_not_wait_for_the_policy(
    cluster, tiny_model, tmp_path, run_dir
):
    def rollout_calls():
        return sum(read_pulse(each).finished for each in run_dir.glob("watch/*/rollout.*.pulse"))

    overrides = on("cpu", tiny_model, "training.overlap=true", "steps=3")
    (hold := Faults(f"{run_dir}-faults").of(0).folder / "hold-1").touch()
    with Job(
        tmp_path, *HOOKED, f"run_dir={run_dir}", *overrides, env={"RAY_ADDRESS": cluster}
    ) as job:
        job.until(lambda: actor_status(run_dir, "policy").get("doing") == "in train", "training")
        # Its `__init__` is no call. Two measure the prompts, one scores, and two sample.
        job.until(lambda: rollout_calls() == 5, "the next step's samples")
        hold.unlink()
        job.finish()
    # The samples are stale from the first gradient on. A step with no reward has none.
    rows = metrics(run_dir)
    stale = [any(row["grad_norm"] for row in rows[:step]) for step in range(3)]
    assert [row["logprob_gap"] > 1e-5 for row in rows] == stale
    assert stale[-1]


def test_a_colocated_engine_starts_asleep_and_only_sampling_wakes_it(tiny_model, monkeypatch):
    from raykeep.recipes.engines.with_transformers import TransformersEngine

    calls = []
    monkeypatch.setattr(TransformersEngine, "sleep", lambda _: calls.append("sleep"))
    config = read_config("grpo", on("cpu", tiny_model, "rollout.colocate=true"))
    Rollout(config, Pretrained.find(str(tiny_model)))
    assert calls == ["sleep"]
    with pytest.raises(RaykeepError, match=r"overlap needs GPUs of its own"):
        read_config("grpo", ["rollout.colocate=true", "training.overlap=true"])
