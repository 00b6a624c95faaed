import importlib.util

import pytest
import ray

import raykeep
from tests.support.flat_sharded import Trainers, Zero, assert_survives_kills

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.timeout(900),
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


@pytest.mark.deepspeed
def test_another_number_of_ranks_is_refused_and_nothing_is_lost(cluster, run_dir, faults):
    def launch(size, steps):
        with raykeep.start(run_dir) as run:
            group = Trainers.options(name="policy").group(size, {"z": (Zero, {"stage": 2})}, faults)
            return [ray.get(group.train.remote(n)) for n in run.steps(steps, progress=False)]

    launch(2, 1)
    with pytest.raises(raykeep.RaykeepError, match="ranks"):
        launch(1, 2)
    assert len(launch(2, 2)) == 1
