"""The driver's view of each role: one actor, a group of ranks, or several replicas."""

from typing import Any

import ray

import raykeep
from raykeep.recipes.grpo.config import Config, Role
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.roles import Rollout
from raykeep.recipes.grpo.samples import Samples


def ranks_of(
    cls: type[raykeep.KeptActor], name: str, config: Config, pretrained: Pretrained
) -> Any:
    """A group, or with one rank a lone actor that is called in the same way."""
    configured, size = (
        cls.options(name=name, **_options(config, name)),
        getattr(config, name).ranks,
    )
    if size > 1:
        return configured.group(size, config, pretrained)
    return _AsGroup(configured.remote(config, pretrained))


class _AsGroup:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, method: str) -> "_AsGroup":
        return _AsGroup(getattr(self._wrapped, method))

    def remote(self, *args: Any) -> list[Any]:
        return [self._wrapped.remote(*args)]


class Rollouts:
    """Replicas that live and die apart."""

    def __init__(self, config: Config, pretrained: Pretrained) -> None:
        count, configured = (
            config.rollout.replicas,
            Rollout.options(**_options(config, "rollout")),
        )
        names = [f"rollout/{n}" for n in range(count)] if count > 1 else ["rollout"]
        self._replicas = [
            configured.options(name=name).remote(config, pretrained, n)
            for n, name in enumerate(names)
        ]

    def generate(self, prompts: list[str], *, greedy: bool = False) -> Samples:
        """Each replica has a fixed share. Giving work to whichever is free would let a restart
        change who samples what.
        """
        count = len(self._replicas)
        shares = (
            prompts[len(prompts) * n // count : len(prompts) * (n + 1) // count]
            for n in range(count)
        )
        pairs = zip(self._replicas, shares, strict=True)
        parts = [each.generate.remote(share, greedy=greedy) for each, share in pairs if share]
        return Samples.joined(ray.get(parts))

    def load_weights(self, version: Any) -> list[Any]:
        return [replica.load_weights.remote(version) for replica in self._replicas]


def _options(config: Config, name: str) -> dict[str, Any]:
    role: Role = getattr(config, name)
    gpus = role.num_gpus
    if gpus is None:
        gpus = gpu_share(config, name, int(ray.cluster_resources().get("GPU", 0)))
    return {
        "num_cpus": role.num_cpus,
        "num_gpus": gpus,
        "resources": dict(role.resources),
        "call_timeout": role.call_timeout,
    }


def gpu_share(config: Config, name: str, gpus: int) -> float:
    """A GPU for each process if there are enough. Otherwise those that can share one do.

    A rank cannot: Ray might give two ranks the same GPU, which NCCL refuses.
    """
    ranks = {"policy": config.policy.ranks, "reference": config.reference.ranks}
    counts = ranks | {"rollout": config.rollout.replicas}
    if gpus == 0 or gpus >= sum(counts.values()):
        return min(gpus, 1)
    whole = {role for role, count in ranks.items() if count > 1} | (
        {"policy"} if gpus > 1 else set()
    )
    if name in whole:
        return 1
    left = max(gpus - sum(counts[role] for role in whole), 1)
    sharing = sum(count for role, count in counts.items() if role not in whole)
    return 100 // -(-sharing // left) / 100
