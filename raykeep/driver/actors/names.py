"""Names a run's actors. A name that a kill has freed gets a new life, with a folder of its own.

The killed actor's folder must stay, since the last mark or a snapshot may still need it.
"""

import re
from collections import Counter, defaultdict

from raykeep.errors import RaykeepError
from raykeep.store.folder import file_name
from raykeep.store.mark import Mark


def _stored(name: str, life: int) -> str:
    return name if life == 1 else f"{name} ({life})"


def are_of_one_name(one: str, other: str) -> bool:
    """Say whether two stored names are those of lives of the same actor."""
    return len({re.sub(r" \(\d+\)$", "", each) for each in (one, other)}) == 1


class Names:
    """A `name` is the script's, and a stored name is that of one of its lives."""

    def __init__(self, mark: Mark | None) -> None:
        self._mark = mark
        self._lives = {name: list(each) for name, each in mark.lives.items()} if mark else {}
        self._made_early: Counter[str] = Counter()  # in this launch, before the loop
        self._last: Counter[str] = Counter({name: last for name, (_, last) in self._lives.items()})
        self._claimed: set[str] = set()
        self._freed: dict[str, list[str]] = defaultdict(list)  # default names, by their base
        self._bases: dict[str, str] = {}
        self._families: dict[str, str] = {}  # the same, with those of children
        self.in_loop = False
        self.living: dict[str, str] = {}  # the stored name of each
        self.killed: set[str] = set()  # stored names
        self.killed_earlier: list[str] = []  # made again by a resumed script, though they had ended
        self.unnamed: Counter[str] = Counter()  # how many of each class have a default name

    def choose(self, given: object, base: str, of_a_child: str | None = None) -> str:
        """Return the name that was given, or a child's, or else `base`, `base-2` and so on."""
        name = of_a_child if given is None else given
        if name is None and self._freed[base]:
            name = self._freed[base].pop()
        elif name is None:
            self.unnamed[base] += 1
            name = base if self.unnamed[base] == 1 else f"{base}-{self.unnamed[base]}"
            self._bases[name] = base
        if not (isinstance(name, str) and name.isprintable() and 0 < len(file_name(name)) < 150):
            raise RaykeepError(f"an actor's name must be a short line of text, not {name!r}")
        if name in self.living:
            raise RaykeepError(f"this run already has an actor named {name!r}")
        self._families.pop(name, None)
        if given is None:
            self._families[name] = re.sub(r"-\d+$", "", name)
        return name

    def unnamed_before_the_loop(self) -> dict[str, str]:
        """Return the stored name of each, with the default name of the first of its kind."""
        return {self.living[n]: base for n, base in self._families.items() if n in self.living}

    def next_life(self, name: str) -> str:
        """Return the stored name for a new actor. On a resume that is the one that was alive."""
        marked = self._marked(name)
        if marked is not None and marked not in self._claimed and not self._is_passing(name):
            return marked
        return _stored(name, max(self._last[name], marked is not None) + 1)

    def add(self, name: str, stored: str) -> None:
        marked, early = self._marked(name), self._lives.get(name, (0, 0))[0]
        if marked is None and early and not self.in_loop and not self._is_passing(name):
            self.killed_earlier.append(stored)
        self._last[name] = max(self._last[name], marked is not None) + (stored != marked)
        self._made_early[name] += not self.in_loop
        self._claimed.add(stored)
        self.living[name] = stored

    def remove(self, stored: str) -> None:
        (name,) = (name for name, each in self.living.items() if each == stored)
        del self.living[name]
        self.killed.add(stored)
        self._lives.setdefault(name, [0, 0])
        if name in self._bases:
            self._freed[self._bases[name]].append(name)

    def for_mark(self) -> dict[str, list[int]]:
        return {name: [self._made_early[name], self._last[name]] for name in list(self._lives)}

    def _is_passing(self, name: str) -> bool:
        """Say whether the script will kill this one, and make another, before its loop."""
        then = self._mark.lives.get(name, (0, 0))[0] if self._mark else 0
        return not self.in_loop and self._made_early[name] + 1 < then

    def _marked(self, name: str) -> str | None:
        if (mark := self._mark) is None:
            return None
        lives = range(mark.lives.get(name, (0, 1))[1], 0, -1)
        stored = (_stored(name, life) for life in lives)
        return next(
            (each for each in stored if each in mark.positions or each in mark.servers), None
        )
