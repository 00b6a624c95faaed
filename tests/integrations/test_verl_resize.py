"""A verl run resumes on another number of GPUs, with the whole state that it had."""

import importlib.util
import json
import signal
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

from raykeep import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.store.mark import read_mark
from raykeep.util import disk
from tests.integrations.test_verl_async import (
    SEPARATE,
    assert_each_prompt_was_trained_on_once,
    started,
)
from tests.support.resizing import launches
from tests.support.runs import Job, incidents, metrics, status
from tests.support.states import assert_same
from tests.support.verl_engines import Engine
from tests.support.verl_job import ACTOR, PPO, broken_rules, environment, overrides, write_task

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.verl,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]
STEPS = 4
# Twelve samples a step, which one, two or three ranks can share.
SHARED = [f"{ACTOR}.rollout.n=3", f"{ACTOR}.actor.optim.lr_warmup_steps=9"]
SHARED += [f"{role}.ppo_micro_batch_size_per_gpu=2" for role in (f"{ACTOR}.actor", "critic")]
SHARED += [f"{ACTOR}.{role}.log_prob_micro_batch_size_per_gpu=2" for role in ("ref", "rollout")]
SHARED += ["critic.forward_micro_batch_size_per_gpu=2"]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


@pytest.fixture
def launch(tmp_path, run_dir, faults):
    def launch(words, *, gpus, room=None, engine=1):
        sizes = (
            f"trainer.n_gpus_per_node={gpus}",
            f"++ray_kwargs.ray_init.resources.NPU={room or gpus}",
        )
        sizes += (f"{ACTOR}.rollout.tensor_model_parallel_size={engine}",)
        command = "-m", "raykeep", "verl", "--dir", run_dir, *words, *SHARED, *sizes
        env = environment(faults, "verl_repeat", "verl_whole_state")
        return Job(tmp_path, *command, env=env, cwd=tmp_path)

    return launch


def die_after(step, job, run_dir, faults):
    """Kill every process in the next step, and leave no checkpoint of that one."""
    faults.arm(point := f"generate-{step}", sig=signal.SIGSTOP)
    job.until(lambda: not any(each.startswith(point) for each in faults.armed()), point)
    job.kill_everything()
    mark, history = read_mark(folder := RunFolder(run_dir)), folder.actor("policy").history
    assert mark.step == step
    disk.remove_tree(history.checkpoint(mark.positions["policy"]))


def lines(faults, name):
    return [json.loads(each) for each in (faults.folder / name).read_text().splitlines()]


def hand_overs(faults, role):
    """Require that each update began where the last had ended. Returns the changes of size."""
    ended, sizes = {}, set()
    for line in (each for each in lines(faults, "whole") if each["role"] == role):
        if state := line.get("after"):
            ended[state["schedule"][0]] = state, line["ranks"]
        elif step := line["before"]["schedule"][0]:
            assert line["before"]["moments"]
            assert line["before"] == ended[step][0]
            sizes.add((ended[step][1], line["ranks"]))
    return {each for each in sizes if each[0] != each[1]}


def assert_finished(run_dir, faults):
    assert [row["training/global_step"] for row in metrics(run_dir)] == [*range(1, STEPS + 1)]
    assert broken_rules(faults) == []


def test_fsdp1_goes_on_after_a_death_and_after_a_stop(task, launch, run_dir, faults):
    """PPO with offloading, on verl's default trainer. Servers go, and new ones come."""
    words = [*overrides(task, steps=STEPS, strategy="fsdp", v1=True), *PPO]
    words += [f"{ACTOR}.actor.fsdp_config.{each}_offload=True" for each in ("param", "optimizer")]
    with launch(words, gpus=2) as job:
        die_after(2, job, run_dir, faults)
    with launch([*words, "trainer.total_training_steps=3"], gpus=1, room=2) as job:
        told = job.finish().stderr
    assert "replaying it at 2 ranks" in told
    assert "resumed at 1 rank, from 2" in told
    with launch(words, gpus=3) as job:
        assert "differed" not in job.finish().stderr
    assert hand_overs(faults, "actor") == hand_overs(faults, "critic") == {(2, 1), (1, 3)}
    assert status(run_dir)["steps_lost"] == 0
    assert_finished(run_dir, faults)


def test_fsdp2_goes_on_with_a_larger_engine_and_recovers_without_reading_its_weights(
    task, launch, run_dir, faults
):
    words = overrides(task, steps=STEPS)
    with launch(words, gpus=1) as job:
        die_after(2, job, run_dir, faults)
    faults.of(1).arm("push-3")
    with launch(words, gpus=2, engine=2) as job:
        job.finish()
    assert hand_overs(faults, "actor") == {(1, 2)}
    assert status(run_dir)["steps_lost"] == 0
    assert incidents(run_dir, "actor", "check")[-1] == ("policy/1", "identical")
    built = [(each["role"], each["is_read"]) for each in lines(faults, "built")]
    assert built[-2:] == [("reference", True), ("actor", False)]
    assert_finished(run_dir, faults)


def test_lora_goes_back_to_its_snapshot_when_a_gpu_is_gone(task, launch, run_dir, faults):
    words = [*overrides(task, steps=STEPS, strategy="fsdp", v1=True), "snapshots.every=2"]
    words += [f"{ACTOR}.model.lora_rank=4", f"{ACTOR}.rollout.load_format=safetensors"]
    with launch(words, gpus=2) as job:
        die_after(3, job, run_dir, faults)
    with launch(words, gpus=1) as job:
        told = job.finish().stderr
    assert "the cluster has no room for that" in told
    assert "its snapshot of step 2; 1 step is lost, and done again" in told
    assert hand_overs(faults, "actor") == {(2, 1)}
    assert status(run_dir)["steps_lost"] == 1
    assert_finished(run_dir, faults)


def test_separate_async_goes_on_with_fewer_training_gpus(tmp_path, run_dir, faults):
    """It keeps a copy of each rank's shards during a step."""
    for gpus, steps in ((2, 2), (1, STEPS)):
        sizes = f"trainer.n_gpus_per_node={gpus}", f"{ACTOR}.rollout.tensor_model_parallel_size=1"
        with started(tmp_path, faults, steps, *SEPARATE, *sizes) as job:
            told = job.finish().stderr
    assert "resumed at 1 rank, from 2" in told
    assert_each_prompt_was_trained_on_once(faults, STEPS)
    assert_finished(run_dir, faults)


def test_each_way_that_verl_shards_in_loads_at_other_sizes(task, tmp_path, faults, monkeypatch):
    for name, value in environment(faults).items():
        monkeypatch.setenv(name, value)
    options = {
        "flat": {},
        "original": {"use_orig_params": True},
        "lora": {"lora_rank": 3},
        "original lora": {"lora_rank": 3, "use_orig_params": True},
        "hybrid": {"shard_size": 2, "param_offload": True, "optimizer_offload": True},
        "fsdp2 hybrid": {"strategy": "fsdp2", "shard_size": 2},
        "fsdp2 lora": {"strategy": "fsdp2", "lora_rank": 3},
    }
    ways = {name: partial(Engine, path=task / "model", **each) for name, each in options.items()}
    preload = "verl", "verl.workers.engine.fsdp"
    for before, after in pairwise(launches(tmp_path / "sizes", [2, 1, 4, 3], ways, 1, preload)):
        for name in ways:
            assert any(key[1] == "step" and e is not None for key, e in before[name][1].items())
            assert_same(after[name][0], before[name][1], name)


@pytest.mark.parametrize("mode", ["auto", "resume_path"])
def test_a_checkpoint_of_verls_from_another_size_is_refused(tmp_path, mode):
    from raykeep.integrations.verl.sizes import require_loadable

    (actor := tmp_path / "global_step_5" / "actor").mkdir(parents=True)
    (actor / "model_world_size_16_rank_0.pt").touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    where = {"default_local_dir": tmp_path, "resume_from_path": str(actor.parent)}
    settings = SimpleNamespace(resume_mode=mode, n_gpus_per_node=8, nnodes=2, **where)
    require_loadable(settings)
    settings.nnodes = 1
    with pytest.raises(RaykeepError, match=r"global_step_5 on 16 GPUs .* this job has 8"):
        require_loadable(settings)
