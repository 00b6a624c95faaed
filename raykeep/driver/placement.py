"""Turns the options that a user gave into Ray's, for a lone actor or for each rank of a group."""

from collections.abc import Mapping
from typing import Any

from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raykeep._ray import runtime
from raykeep.driver import resources
from raykeep.errors import RaykeepError

_FIXED_OPTIONS = {
    "max_task_retries": (-1, "its calls are retried until the watchdog gives up"),
    "max_pending_calls": (-1, "raykeep's own calls to it must always get through"),
    "lifetime": ("non_detached", "it lives as long as its run"),
    "namespace": (None, "it lives in a namespace of its run's own"),
    "get_if_exists": (False, "each launch creates it anew"),
    "concurrency_groups": (None, "one thread runs its methods"),
    "allow_out_of_order_execution": (False, "its calls run in order"),
}
_STRATEGIES = {None: "PACK", "DEFAULT": "PACK", "SPREAD": "SPREAD"}
_TOKEN = {"memory": 1 << 20}  # Ray refuses an empty bundle


def checked(name: str, size: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return an actor's options with raykeep's defaults, or refuse one that cannot work."""
    # Ray's default wants a free CPU to start on, which a restart might never find.
    options = {"num_cpus": 0} | {key: v for key, v in given.items() if v is not None}
    for option, (value, reason) in _FIXED_OPTIONS.items():
        if options.pop(option, value) != value:
            raise RaykeepError(f"{name} cannot take the option {option}: {reason}")
    if not isinstance(limit := options.get("call_timeout", 1), int | float) or not limit > 0:
        raise RaykeepError(f"the call_timeout of {name} must be seconds above 0, not {limit!r}")
    if size > 1 and 0 < options.get("num_gpus", 0) <= 0.5:
        raise RaykeepError(
            f"{name} needs num_gpus above 0.5: Ray could put two ranks on one GPU, "
            "which NCCL refuses"
        )
    if "label_selector" in options:
        runtime.require_label_selectors()
    strategy = options.get("scheduling_strategy")
    if size and isinstance(strategy, PlacementGroupSchedulingStrategy):
        if strategy.placement_group.bundle_count < size:
            raise RaykeepError(f"the placement group of {name} needs a bundle for each rank")
    elif size and (not isinstance(strategy, str | None) or strategy not in _STRATEGIES):
        raise RaykeepError(
            f'{name} is a group, so its scheduling_strategy is "SPREAD" or a placement group'
        )
    return options


def for_ranks(
    size: int, options: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], PlacementGroup | None]:
    """Return each rank's options, and the placement group if one had to be made."""
    options, made = dict(options), None
    strategy = options.pop("scheduling_strategy", None)
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        group = strategy.placement_group
    else:
        labels = options.pop("label_selector", None)
        selectors: dict[str, Any] = {"bundle_label_selector": [labels] * size} if labels else {}
        bundles = [dict(resources.requested_by(options) or _TOKEN)] * size
        group = made = placement_group(bundles, _STRATEGIES[strategy], **selectors)
    strategies = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(size))
    return [options | {"scheduling_strategy": each} for each in strategies], made
