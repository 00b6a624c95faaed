"""Remembers the secrets of a process's run, by their names.

It is one value for the process, as every message and document is checked against it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from raykeep.redaction.recognising import Secret, secrets_in

_named: dict[str, Secret] = {}
_all: set[Secret] = set()  # with those that have been rotated out


def learn(*sources: object) -> None:
    """Take the secrets of environments, configs or commands. A later source's names go first."""
    for source in sources:
        counts: Counter[str] = Counter()
        for each in dict.fromkeys(secrets_in(source)):
            counts[name := each.name or "the command"] += 1
            adopt([each._replace(name=name if counts[name] == 1 else f"{name} ({counts[name]})")])


def adopt(secrets: Iterable[Secret]) -> None:
    """Take secrets that another process has learnt."""
    for each in secrets:
        _named.pop(each.name, None)
        _named[each.name] = each
        _all.add(each)


def also_hide(stored: Mapping[str, object]) -> None:
    """Hide the secrets of an earlier launch's config, which may since have been rotated."""
    _all.update(secrets_in(stored))


def current() -> tuple[Secret, ...]:
    """Return what has been learnt and adopted, the latest last."""
    return tuple(_named.values())


def ever() -> frozenset[Secret]:
    return frozenset(_all)
