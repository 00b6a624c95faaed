import pytest
import torch
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

from tests.support.flat_sharded import Fsdp1, assert_survives_kills


@pytest.mark.long
def test_fsdp1_matches_its_twin_after_kills_and_exports_its_weights(cluster, tmp_path, faults):
    ways = {
        "flat": (Fsdp1, {}),
        "original": (Fsdp1, {"use_orig_params": True}),
        "mixed": (Fsdp1, {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)}),
        "zero2": (Fsdp1, {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
        "whole": (Fsdp1, {"sharding_strategy": ShardingStrategy.NO_SHARD}),
    }
    assert_survives_kills(ways, tmp_path, faults)
