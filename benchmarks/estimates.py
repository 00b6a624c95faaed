"""Means and ratios with their standard errors."""

from statistics import mean, stdev
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    error: float

    def __format__(self, form):
        return f"{self.value:{form}} ± {self.error:{form.lstrip('+')}}"


def mean_of(values):
    error = stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")
    return Estimate(mean(values), error)


def ratio_of(tops, bottoms):
    """The ratio of two sums, whose terms were measured in pairs."""
    ratio = sum(tops) / sum(bottoms)
    rests = [top - ratio * bottom for top, bottom in zip(tops, bottoms, strict=True)]
    return Estimate(ratio, mean_of(rests).error / mean(bottoms))


def excess_of(kept, plain):
    """The share by which `kept` is longer than `plain`."""
    ratio, error = ratio_of(kept, plain)
    return Estimate(ratio - 1, error)
