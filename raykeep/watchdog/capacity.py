"""Tells an actor for which the cluster has no capacity from one that Ray is merely starting."""

from collections.abc import Mapping, Sequence

Resources = Mapping[str, float]

SETTLE_SECONDS = 3.0
_UNEXPLAINED_SECONDS = 60.0
SLACK = 1e-4  # Ray counts resources in ten-thousandths


def fits(asks: Resources, nodes: Sequence[Resources]) -> bool:
    return any(all(node.get(r, 0) + SLACK >= n for r, n in asks.items()) for node in nodes)


def all_fit(needs: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """Say whether there is a place for each of `needs` at once, taking the largest first."""
    left = [dict(each) for each in nodes]
    for asks in sorted(needs, key=lambda each: (-each.get("GPU", 0), -sum(each.values()))):
        if (node := next((each for each in left if fits(asks, [each])), None)) is None:
            return False
        node.update({name: node.get(name, 0) - amount for name, amount in asks.items()})
    return True


def waiting_for(asks: Resources, ranks: int, seconds: float, *, has_capacity: bool) -> str | None:
    """Say what an actor is waiting for, once it has waited long enough to be sure.

    `ranks` counts a group's that are not placed, and is 0 for a lone actor. `has_capacity` is as
    far as can be told: labels and affinities are not looked at.
    """
    if seconds < (_UNEXPLAINED_SECONDS if has_capacity else SETTLE_SECONDS):
        return None
    what = ", ".join(f"{amount:g} {resource}" for resource, amount in asks.items())
    if has_capacity or not what:
        return f"Ray to find it a node{f' with {what}' if what else ''} and start it"
    if ranks:
        return f"a node with room for {ranks} of its ranks, each of which needs {what}"
    return f"a node with {what} free"
