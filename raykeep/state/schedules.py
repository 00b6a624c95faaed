"""Carries a learning-rate schedule over to a new base rate, at the point that it has reached."""

from typing import Any

# In torch's optimizers and schedulers: the name of a base rate, and of the rate that follows it.
FOLLOWERS = {"initial_lr": "lr", "base_lrs": "_last_lr"}


def rescaled(rate: Any, old_base: Any, new_base: Any) -> Any:
    """Return the rate, or the list of rates, as the same share of the new base."""
    if all(isinstance(each, list) for each in (rate, old_base, new_base)):
        return list(map(rescaled, rate, old_base, new_base))
    are_numbers = all(isinstance(each, int | float) for each in (rate, old_base, new_base))
    if not are_numbers or old_base == new_base:
        return rate
    return new_base * (rate / old_base) if old_base else new_base
