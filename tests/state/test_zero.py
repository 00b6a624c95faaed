import importlib.util

import pytest

from tests.support.flat_sharded import Zero, assert_survives_kills

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]
STAGES = 1, 2, 3


def test_each_stage_matches_its_twin_after_kills_and_exports_its_weights(cluster, tmp_path, faults):
    ways = {f"zero{stage}": (Zero, {"stage": stage}) for stage in STAGES}
    assert_survives_kills(ways, tmp_path, faults)


@pytest.mark.deepspeed
def test_so_does_each_when_it_is_offloaded(cluster, tmp_path, faults):
    ways = {f"host{stage}": (Zero, {"stage": stage, "to_host": True}) for stage in STAGES}
    ways["between"] = Zero, {"stage": 3, "between_calls": True}
    ways["fp32"] = Zero, {"stage": 1, "fp32_grads": True}
    assert_survives_kills(ways, tmp_path, faults)
