"""Refuses actors that the cluster could never place. Ray would wait for them for ever."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray

from raykeep._ray import gcs
from raykeep.watchdog.capacity import SLACK, Resources, fits


def requested_by(options: Mapping[str, Any]) -> Resources:
    """Return the resources that options ask for. A placement group has reserved its own."""
    strategy = options.get("scheduling_strategy")
    if getattr(strategy, "placement_group", None) or options.get("placement_group"):
        return {}
    return named_by(options)


def named_by(options: Mapping[str, Any]) -> Resources:
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    asked = {resource: options.get(option) for resource, option in named.items()}
    asked |= options.get("resources") or {}
    if accelerator := options.get("accelerator_type"):
        asked[f"accelerator_type:{accelerator}"] = 0.001
    return {resource: amount for resource, amount in asked.items() if amount}


def cluster_resources() -> dict[str, float]:
    """Return what `ray.cluster_resources` does, or what an autoscaler could raise that to."""
    now, most = ray.cluster_resources(), gcs.most_resources()
    return {name: max(now.get(name, 0), most.get(name, 0)) for name in {*now, *most}}


def node_sizes() -> list[Resources] | None:
    """Return each living node's resources, or None on a cluster that may grow."""
    if gcs.cluster_may_grow():
        return None
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def shortfall(name: str, asked: Mapping[str, Resources], nodes: Sequence[Resources]) -> str | None:
    """Say why the actor `name` does not fit beside the others in `asked`, if it does not."""
    for resource, amount in asked[name].items():
        largest = max((node.get(resource, 0) for node in nodes), default=0)
        if amount > largest + SLACK:
            has = "the largest node has" if len(nodes) > 1 else "the cluster has"
            return f"{name} asks for {amount:g} {resource}, but {has} {largest:g}"
        shares = {actor: wants[resource] for actor, wants in asked.items() if resource in wants}
        total = sum(node.get(resource, 0) for node in nodes)
        if sum(shares.values()) > total + SLACK:
            each = ", ".join(f"{actor} {share:g}" for actor, share in list(shares.items())[:12])
            each += ", ..." * (len(shares) > 12)
            return (
                f"the actors ask for {sum(shares.values()):g} {resource} ({each}), "
                f"but the cluster has {total:g}"
            )
    if not fits(asked[name], nodes):
        return f"{name} asks for {dict(asked[name])}, and no one node has all of that"
    return None
