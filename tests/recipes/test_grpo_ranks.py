"""GRPO with a policy of two FSDP ranks and two rollout replicas, on the tiny model."""

import shutil
import signal

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.sharded import requests_for
from raykeep.checkpoint.tensors import dtype_named
from tests.support.faults import Faults
from tests.support.grpo import GRPO, train_here, weights
from tests.support.nodes import Nodes
from tests.support.runs import (
    Job,
    actor_status,
    cli,
    incidents,
    kill_actor,
    metrics,
    status,
)
from tests.support.states import assert_same
from tests.support.tiny_model import tiny_overrides

pytestmark = pytest.mark.timeout(600)

HOOKED = "-m", "tests.support.hooked", "grpo"
STEPS = 10


@pytest.fixture(scope="module")
def overrides(tiny_model):
    return [*tiny_overrides(tiny_model), "policy.ranks=2", "rollout.replicas=2", f"steps={STEPS}"]


@pytest.fixture(scope="module")
def calm(cluster, overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    train_here("grpo", f"run_dir={folder / 'run'}", *overrides)
    return folder / "run"


@pytest.mark.long
def test_kills_of_ranks_change_nothing(cluster, calm, overrides, tmp_path, run_dir):
    faults = Faults(f"{run_dir}-faults")
    faults.of(1).arm("after-shard-write")  # in the first save
    faults.of(1).arm("kill-peer-3")  # rank 0, inside a collective
    faults.of(1).arm("after-read-model.model.norm.weight")  # in the recovery from that
    faults.of(0).arm("kill-both-6")
    (hold := faults.of(0).folder / "hold-8").touch()
    command = *HOOKED, f"run_dir={run_dir}", *overrides
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        job.until(lambda: status(run_dir)["step"] >= 5, "step 5")
        kill_actor(run_dir, "rollout/1")
        hold.unlink()
        job.finish()
    assert faults.armed() == []
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))
    found = [each for each in incidents(run_dir, "actor", "doing") if each[0] != "rollout/1"]
    assert found[:3] == [
        ("policy/1", "while saving"),
        ("policy/0", "in train"),
        ("policy/1", "while loading its checkpoint"),
    ]
    assert [doing for _, doing in found[3:]] == ["in train"]  # one incident for both
    assert [actor_status(run_dir, name)["restarts"] for name in ("reference", "rollout/0")] == [
        0,
        0,
    ]
    assert cli("export", run_dir, tmp_path / "out").returncode == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == weights(calm)


@pytest.mark.drills
def test_a_killed_node_and_a_paused_one_change_nothing(cluster, overrides, tmp_path, run_dir):
    def until_step_after(count):
        def recoveries():
            found = incidents(run_dir, "actor", "outcome")
            return sum(name.startswith("policy") and end == "recovered" for name, end in found)

        job.until(lambda: recoveries() == count, "the recovery")
        step = status(run_dir)["step"]
        job.until(lambda: status(run_dir)["step"] > step + 1, "more steps")

    overrides = [*overrides, "steps=20"]  # or it would end before its second node does
    train_here("grpo", f"run_dir={(calm := tmp_path / 'calm')}", *overrides)
    command = *GRPO, f"run_dir={run_dir}", *overrides, "policy.resources.slot=1"
    with Nodes() as nodes:
        first, second = nodes.add(slot=1), nodes.add(slot=1)
        with Job(tmp_path, *command, env=nodes.env) as job:
            until_step_after(0)
            first.kill_everything()
            job.until(lambda: "room for 1 of its ranks" in job.stderr, "the wait")
            nodes.add(slot=2)
            until_step_after(1)
            paused = second.signal_everything(signal.SIGSTOP)
            until_step_after(2)
            nodes.wake(paused)
            job.finish()
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))
    assert sum(name.startswith("policy") for name in incidents(run_dir, "actor")) == 2
    assert set(incidents(run_dir, "cause")) == {"node_lost"}


def saved_tensors(run_dir):
    """The policy's weights and moments, whole, from its newest checkpoint."""
    checkpoint = Checkpoint(max((run_dir / "actors/policy/checkpoints").iterdir()))
    tensors = []
    for key, (_, home, _, like, *_) in checkpoint.manifest.layout["blocks"].items():
        if "inv_freq" not in key and (home or like):
            array = checkpoint.manifest.arrays[key]
            tensor = torch.empty(array.shape, dtype=dtype_named(array.dtype))
            checkpoint.read(list(requests_for(checkpoint, key, tensor)), 1 << 22)
            tensors.append((home or like, tensor))
    return checkpoint.manifest.layout.get("parts", 1), tensors


@pytest.mark.long
def test_it_goes_on_at_one_rank_and_at_three(cluster, calm, overrides, tmp_path):
    _, expected = saved_tensors(calm)
    rows = []
    for ranks in (1, 3):
        folder = shutil.copytree(calm, tmp_path / str(ranks))
        sizes = f"policy.ranks={ranks}", f"reference.ranks={min(ranks, 2)}", "rollout.replicas=1"
        train_here("grpo", f"run_dir={folder}", *overrides, *sizes, f"steps={STEPS + 1}")
        rows.append(metrics(folder)[-1])
        for later in sorted((folder / "actors/policy/checkpoints").iterdir(), reverse=True):
            if Checkpoint(later).manifest.layout["step"] > STEPS:
                shutil.rmtree(later)
        parts, found = saved_tensors(folder)
        assert parts == ranks
        assert_same(found, expected)
    assert rows[0] == pytest.approx(rows[1], rel=1e-3, abs=1e-6)


@pytest.mark.long
def test_ranks_merge_an_adapter_as_peft_does(cluster, tiny_model, run_dir):
    settings = *tiny_overrides(tiny_model), "policy.ranks=2", "lora.rank=2", "training.kl_weight=0"
    for launch in (("lora.merge=false", "steps=1"), ("lora.merge=true", "steps=2")):
        train_here("grpo", f"run_dir={run_dir}", *settings, *launch)
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    before = base.model.layers[0].mlp.up_proj.weight.clone()
    expected = peft.PeftModel.from_pretrained(base, run_dir / "adapter").merge_and_unload()
    found = AutoModelForCausalLM.from_pretrained(run_dir / "model")
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    assert (found.model.layers[0].mlp.up_proj.weight - before).abs().max() > 1e-3
