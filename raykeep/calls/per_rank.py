"""Defines `per_rank`, for an argument or an option that differs between a group's ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from raykeep.errors import RaykeepError


@dataclass(frozen=True)
class PerRank:
    values: Sequence[Any] | Callable[[int], Any]

    def __reduce__(self) -> NoReturn:
        raise RaykeepError(
            "per_rank(...) must be a whole argument or option of a group, and not inside another"
        )


def per_rank(values: Iterable[Any] | Callable[[int], Any]) -> Any:
    """Give each rank of a group its own value: the r-th of `values`, or `values(r)`.

    It stands for an argument of `.group(...)` or of a call on the group, or for an option.
    """
    if callable(values):
        return PerRank(values)
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise RaykeepError(f"per_rank takes a list or a function of the rank, not {values!r:.60}")
    return PerRank(list(values))


def differs(*values: Any) -> bool:
    return any(isinstance(each, PerRank) for each in values)


def of_rank(value: Any, rank: int, size: int) -> Any:
    if not isinstance(value, PerRank):
        return value
    if not size:
        raise RaykeepError("per_rank is for the ranks of a group, and this is a lone actor")
    if callable(value.values):
        return value.values(rank)
    if len(value.values) != size:
        raise RaykeepError(f"per_rank has {len(value.values)} values for a group of {size}")
    return value.values[rank]
