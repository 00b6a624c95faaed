"""Divides a cluster's GPUs among a recipe's roles. It imports neither Ray nor torch."""

from raykeep.recipes.config import RecipeConfig


def gpu_share(config: RecipeConfig, name: str, gpus: int) -> float:
    """Return a role's `num_gpus`: a whole GPU if there are enough, and otherwise a share.

    A rank cannot share: Ray might give two ranks the same GPU, which NCCL refuses.
    """
    references = config.reference.ranks if config.training.kl_weight else 0
    ranks, rollout = {"policy": config.policy.ranks, "reference": references}, config.rollout
    counts = ranks | {"rollout": rollout.replicas * rollout.tensor_parallel}
    if gpus and rollout.colocate:  # two ranks do not fit one GPU, nor two engines beside a rank
        return {"policy": 0.55, "rollout": 0.4, "reference": 0.04 if references < 2 else 1}[name]
    if gpus and name == "rollout" and rollout.tensor_parallel > 1:
        return rollout.tensor_parallel
    if gpus == 0 or gpus >= sum(counts.values()):
        return min(gpus, 1)
    whole = {role for role, count in ranks.items() if count > 1} | (
        {"policy"} if gpus > 1 else set()
    )
    whole |= {"rollout"} if rollout.tensor_parallel > 1 else set()
    if name in whole:
        return 1
    left = max(gpus - sum(counts[role] for role in whole), 1)
    sharing = sum(count for role, count in counts.items() if role not in whole)
    return 100 // -(-sharing // left) / 100
