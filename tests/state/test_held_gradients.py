"""Gradients that are not yet synchronised come back from a checkpoint, a copy and a resume."""

import pytest
import ray
import torch
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

import raykeep
from tests.support.accumulating import Accumulator, Ddp, Fsdp1, Fsdp2
from tests.support.runs import incidents, kill_actor, status

pytestmark = pytest.mark.long

ALL_FLAGS = "set_requires_gradient_sync", "set_reshard_after_backward", "set_is_last_backward"
MIXED = {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}
ORIGINAL = {"use_orig_params": True}
ZERO2 = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
WHOLE = {"sharding_strategy": ShardingStrategy.NO_SHARD}
ON_TWO_RANKS = {
    "fsdp2": (Fsdp2, {}),
    "fsdp2 mixed": (Fsdp2, {"mixed": True}),
    "fsdp2 gathered": (Fsdp2, {"flags": ALL_FLAGS}),
    "fsdp2 unused": (Fsdp2, {"skips_extra": True}),
    "fsdp2 mixed unused": (Fsdp2, {"mixed": True, "skips_extra": True}),
    "fsdp1": (Fsdp1, {}),
    "fsdp1 original": (Fsdp1, ORIGINAL),
    "fsdp1 mixed": (Fsdp1, MIXED),
    "fsdp1 mixed original": (Fsdp1, MIXED | ORIGINAL),
    "fsdp1 zero2": (Fsdp1, ZERO2),
    "fsdp1 zero2 original": (Fsdp1, ZERO2 | ORIGINAL),
    "fsdp1 whole mixed": (Fsdp1, WHOLE | MIXED),
    "fsdp1 whole original": (Fsdp1, WHOLE | ORIGINAL),
    "ddp": (Ddp, {}),
    "ddp views": (Ddp, {"gradient_as_bucket_view": True}),
    "ddp unused": (Ddp, {"find_unused_parameters": True}),
}
ON_FOUR_RANKS = {
    "hsdp": (Fsdp2, {"mesh": (2, 2)}),
    "hsdp reduced in part": (Fsdp2, {"mesh": (2, 2), "flags": ["set_requires_all_reduce"]}),
    "tensor parallel": (Fsdp2, {"mesh": (2, 2), "splits_tensors": True}),
    "tensor parallel mixed": (Fsdp2, {"mesh": (2, 2), "splits_tensors": True, "mixed": True}),
}


def differing(found, expected):
    """Name the ways whose losses or weights differ at some step on some rank."""
    pairs = (pair for step in zip(found, expected, strict=True) for pair in zip(*step, strict=True))
    return {name for ours, theirs in pairs for name in theirs if ours[name] != theirs[name]}


@pytest.mark.parametrize(("size", "ways"), [(2, ON_TWO_RANKS), (4, ON_FOUR_RANKS)], ids=["2", "4"])
def test_ranks_end_as_an_undisturbed_run(cluster, tmp_path, faults, size, ways):
    def play(name, steps):
        results, is_calm = [], name == "calm"
        with raykeep.start(folder := tmp_path / name) as run:
            group = Accumulator.options(name="policy", num_cpus=0).group(size, ways, faults)
            for step in (0, 1):  # what a rehearsal of these holds back must go
                ray.get(group.train.remote(step))
            for step in run.steps(steps, progress=False):
                results.append(ray.get(group.train.remote(step, is_dear=step == 8 and not is_calm)))
                if step in (1, 11, 12, 13) and not is_calm:
                    assert run.checkpoint()
                if step in (2, 8) and not is_calm:
                    kill_actor(folder, "policy/1")
        return results

    expected = play("calm", 25)
    found = [each for steps in (18, 20, 25) for each in play("killed", steps)]
    assert differing(found, expected) == set()
    assert incidents(tmp_path / "killed", "check") == ["identical"] * 2
    first, second = incidents(tmp_path / "killed", "done")
    assert "replayed 1 call" in first
    assert "from the fast tier and replayed 0 calls" in second
    assert status(tmp_path / "killed")["check"] == "identical"


def test_another_number_of_ranks_is_refused_until_they_are_synchronised(cluster, run_dir, faults):
    def play(size, steps):
        with raykeep.start(run_dir) as run:
            group = Accumulator.options(name="policy").group(size, {"own": (Fsdp2, {})}, faults)
            return [ray.get(group.train.remote(step)) for step in run.steps(steps, progress=False)]

    play(2, 2)
    words = r"FSDP holds back gradients of ways\.own\.model, .*Resume at 2,"
    with pytest.raises(raykeep.RaykeepError, match=words):
        play(1, 5)
    assert len(play(2, 5)) == 3
    assert len(play(1, 6)) == 1
