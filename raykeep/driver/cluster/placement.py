"""Turns the options that a user gave into Ray's, for a lone actor or for each rank of a group."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raykeep._ray import runtime
from raykeep.calls import per_rank
from raykeep.driver.cluster import resources
from raykeep.errors import RaykeepError
from raykeep.watchdog.capacity import SLACK

Options = dict[str, Any]
REPLAY, RESTART = "replay", "restart"
_FIXED_OPTIONS = {
    "max_task_retries": (-1, "its calls are retried until the watchdog gives up"),
    "max_pending_calls": (-1, "raykeep's own calls to it must always get through"),
    "lifetime": ("non_detached", "it lives as long as its run"),
    "namespace": (None, "it lives in a namespace of its run's own"),
    "get_if_exists": (False, "each launch creates it anew"),
    "concurrency_groups": (None, "one thread runs its methods"),
    "allow_out_of_order_execution": (False, "its calls run in order"),
}
TIMEOUTS = "call_timeout", "collective_timeout"
_OF_THE_WHOLE_GROUP = "recovery", "retry_errors", "max_restarts", *TIMEOUTS, "max_concurrency"
_STRATEGIES = {None: "PACK", "DEFAULT": "PACK", "SPREAD": "SPREAD"}
_TOKEN = {"memory": 1 << 20}  # Ray refuses an empty bundle


def checked(name: str, size: int, given: Mapping[str, Any]) -> list[Options]:
    """Return each rank's options with raykeep's defaults, or refuse one that cannot work."""
    if shared := [each for each in _OF_THE_WHOLE_GROUP if per_rank.differs(given.get(each))]:
        raise RaykeepError(f"the {shared[0]} of {name} must be the same for all its ranks")
    each_given = (
        {option: per_rank.of_rank(value, rank, size) for option, value in given.items()}
        for rank in range(max(size, 1))
    )
    ranks = [_checked(name, size, each) for each in each_given]
    if size and not per_rank.differs(given.get("scheduling_strategy")):
        _assign_bundles(name, ranks)
    if size:
        _require_room_in_bundles(name, ranks)
    return ranks


def _checked(name: str, size: int, given: Mapping[str, Any]) -> Options:
    # Ray's default wants a free CPU to start on, which a restart might never find.
    options: Options = {"num_cpus": 0} | {key: v for key, v in given.items() if v is not None}
    for option, (value, reason) in _FIXED_OPTIONS.items():
        if options.pop(option, value) != value:
            raise RaykeepError(f"{name} cannot take the option {option}: {reason}")
    for option in TIMEOUTS:
        if not isinstance(limit := options.get(option, 1), int | float) or not limit > 0:
            raise RaykeepError(f"the {option} of {name} must be seconds above 0, not {limit!r}")
    if not isinstance(retries := options.get("retry_errors", False), bool):
        raise RaykeepError(f"the retry_errors of {name} is True or False, not {retries!r}")
    if not size and "collective_timeout" in options:
        raise RaykeepError(f"collective_timeout is for a group, and {name} is a lone actor")
    if (recovery := options.get("recovery", REPLAY)) not in (REPLAY, RESTART):
        raise RaykeepError(f'the recovery of {name} is "{REPLAY}" or "{RESTART}", not {recovery!r}')
    if size and recovery == RESTART:
        raise RaykeepError(
            f"{name} is a server, so it cannot be a group: a request could be retried on some "
            "ranks and not on others. Make one server for each engine"
        )
    if "label_selector" in options:
        runtime.require_label_selectors()
    return options


def _assign_bundles(name: str, ranks: list[Options]) -> None:
    """Give the ranks the bundles of the user's placement groups: one each, or an equal share."""
    given = ranks[0].get("scheduling_strategy")
    if isinstance(given, str | None) and given in _STRATEGIES:
        return
    bundles = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if isinstance(each, PlacementGroup):
            each = PlacementGroupSchedulingStrategy(each)
        if not isinstance(each, PlacementGroupSchedulingStrategy):
            raise RaykeepError(
                f'{name} is a group, so its scheduling_strategy is "SPREAD", a placement group '
                "or a list of them"
            )
        group, index = each.placement_group, each.placement_group_bundle_index
        capture = each.placement_group_capture_child_tasks
        indices = [index] if index >= 0 else range(group.bundle_count)
        if index >= 0 and each is given and not _fits(ranks, group.bundle_specs[index]):
            indices = range(group.bundle_count)
        bundles += [PlacementGroupSchedulingStrategy(group, n, capture) for n in indices]
    if not bundles or (len(ranks) > len(bundles) and len(ranks) % len(bundles)):
        raise RaykeepError(
            f"the {len(ranks)} ranks of {name} cannot share {len(bundles)} bundles equally; "
            "give each its place with scheduling_strategy=raykeep.per_rank(...)"
        )
    for rank, options in enumerate(ranks):
        options["scheduling_strategy"] = bundles[rank // max(len(ranks) // len(bundles), 1)]


def _fits(ranks: Sequence[Options], bundle: Mapping[str, float]) -> bool:
    asks = [resources.named_by(each) for each in ranks]
    wanted = {resource for each in asks for resource in each}
    return all(sum(a.get(r, 0) for a in asks) <= bundle.get(r, 0) + SLACK for r in wanted)


def _require_room_in_bundles(name: str, ranks: list[Options]) -> None:
    """Refuse ranks that their bundle cannot hold. Ray would wait for them for ever."""
    sharing: dict[tuple[PlacementGroup, int], list[Options]] = {}
    for each in ranks:
        strategy = each.get("scheduling_strategy")
        if isinstance(strategy, PlacementGroupSchedulingStrategy):
            place = strategy.placement_group, strategy.placement_group_bundle_index
            sharing.setdefault(place, []).append(each)
    for (group, index), some in sharing.items():
        is_shared = len(some) > 1 and 0 <= index < group.bundle_count
        if is_shared and not _fits(some, bundle := group.bundle_specs[index]):
            raise RaykeepError(
                f"{len(some)} ranks of {name} do not fit in the bundle {bundle}; the placement "
                "group needs a bundle for each rank, or larger ones"
            )


def in_a_placement_group(ranks: list[Options]) -> tuple[list[Options], PlacementGroup | None]:
    """Return the ranks' options, and the placement group if one had to be made."""
    strategy = ranks[0].get("scheduling_strategy")
    if not isinstance(strategy, str | None):
        return ranks, None
    ranks = [dict(each) for each in ranks]
    labels = [each.pop("label_selector", {}) for each in ranks]
    selectors: dict[str, Any] = {"bundle_label_selector": labels} if any(labels) else {}
    bundles = [dict(resources.requested_by(each) or _TOKEN) for each in ranks]
    made = placement_group(bundles, _STRATEGIES[strategy], **selectors)
    for rank, each in enumerate(ranks):
        each["scheduling_strategy"] = PlacementGroupSchedulingStrategy(made, rank)
    return ranks, made
