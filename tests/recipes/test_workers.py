import math
from types import SimpleNamespace

import pytest
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig

import raykeep
from raykeep._ray import private
from raykeep.cli.config import build, locate, read_layers
from raykeep.cli.recipe import read_config
from raykeep.recipes.gpu_shares import gpu_share
from raykeep.recipes.grpo.config import GrpoConfig
from raykeep.recipes.roles.clients import _options


@pytest.mark.parametrize(
    ("overrides", "gpus", "shares"),
    [
        ([], 0, [0, 0, 0]),
        ([], 1, [0.33, 0.33, 0.33]),
        ([], 2, [1, 0.5, 0.5]),
        ([], 3, [1, 1, 1]),
        (["policy.ranks=4", "reference.ranks=2", "rollout.replicas=2"], 8, [1, 1, 1]),
        (["policy.ranks=7", "training.kl_weight=0"], 8, [1, 1, 1]),
        (["policy.ranks=8", "rollout.replicas=8", "rollout.colocate=true"], 8, [0.55, 0.04, 0.4]),
        (["policy.ranks=6", "rollout.replicas=3"], 8, [1, 0.5, 0.5]),
    ],
)
def test_ranks_get_whole_gpus_and_the_rest_share(overrides, gpus, shares):
    config = build(GrpoConfig, read_layers(locate("grpo"), overrides))
    assert [gpu_share(config, name, gpus) for name in ("policy", "reference", "rollout")] == shares


def test_the_7b_config_fills_eight_gpus():
    config = build(GrpoConfig, read_layers(locate("grpo-7b"), ["rollout.engine=transformers"]))
    assert config.policy.ranks + config.reference.ranks + config.rollout.replicas == 8
    assert {gpu_share(config, name, 8) for name in ("policy", "reference", "rollout")} == {1}


@pytest.mark.parametrize(("most", "gpus"), [(0, 0), (2, 16), (-1, math.inf)])
def test_an_autoscalers_gpu_nodes_count_before_any_has_started(monkeypatch, most, gpus):
    config = ClusterConfig()
    config.node_group_configs.add(name="gpus", resources={"GPU": 8}, max_count=most)
    monkeypatch.setattr(private, "CLUSTER_CONFIG", SimpleNamespace(find=lambda: lambda: config))
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})
    assert raykeep.cluster_resources().get("GPU", 0) == gpus
    assert _options(read_config("grpo", []), "policy")["num_gpus"] == min(gpus, 1)
