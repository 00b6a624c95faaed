"""Carries torch's learning rates over to a new base, at the point that their schedule has reached.

An optimizer or a scheduler is known by torch's layout, which its state dict has too.
"""

from collections.abc import Iterable

from raykeep.change.whole import ABSENT, Part
from raykeep.state.trees import Path


def _base_of(rate: Path) -> Path | None:
    """Return where a current rate's base would be. None if this is no rate."""
    if rate[-3:-2] == ("param_groups",) and rate[-1] == "lr":
        return (*rate[:-1], "initial_lr")
    return (*rate[:-2], "base_lrs", rate[-1]) if rate[-2:-1] == ("_last_lr",) else None


def _rate_of(base: Path) -> Path:
    if base[-3:-2] == ("param_groups",) and base[-1] == "initial_lr":
        return (*base[:-1], "lr")
    return (*base[:-2], "_last_lr", base[-1]) if base[-2:-1] == ("base_lrs",) else base


def is_a_setting(state: Part, path: Path) -> bool:
    """Say whether this is a setting of an optimizer or a scheduler, and none of its tensors."""
    owners = (state.at(path[:n]).members or {} for n in range(1, len(path)))
    is_theirs = any("param_groups" in each or "_last_lr" in each for each in owners)
    return is_theirs and not any(each.size for each in state.at(path).all())


def new_rates(paths: Iterable[Path], first: Part, built: Part, run: Part) -> dict[Path, float]:
    """Return each current rate that these differences between the builds bear on.

    It is the same share of the new base as it was of the old. With no scheduler to give a base,
    the rate that was built is the base.
    """
    rates = {}
    for path in {_rate_of(each) for each in paths}:
        if (base := _base_of(path)) is None:
            continue
        if run.at(base) == ABSENT:
            base = path
        elif run.at(base) != first.at(base):  # a call has made the scheduler, or moved its base
            continue
        rate, old, new = run.at(path).tree, first.at(base).tree, built.at(base).tree
        if not all(type(each) in (int, float) for each in (rate, old, new)):
            continue
        if old == new or (path[-1] != "lr" and not old):
            rates[path] = rate
        elif old or rate == old:
            rates[path] = new if rate == old else new * (rate / old)
    return rates
