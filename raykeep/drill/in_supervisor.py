"""Does the supervisor's part of a drill: nobody is alerted to its faults."""

from collections.abc import Sequence


def alert_urls(_: Sequence[str]) -> Sequence[str]:
    return []
