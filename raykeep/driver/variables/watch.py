"""Looks at the objects of a graph at each step's end, and lists those that have changed.

Small ones are looked at every time. Large ones are in the first steps, and then within an
allowance, so a data set that never changes costs next to nothing.
"""

from collections.abc import Callable, Iterable
from operator import methodcaller

from raykeep.driver.variables import paths, stamps
from raykeep.driver.variables.graph import Graph, Place
from raykeep.driver.variables.parts import IsLeft, Part

# In the weights of parts. All small ones together take a millisecond or two.
_TINY, _MOST_OF_ONE, _MOST_OF_ALL, _OVERHEAD = 64, 8_000, 30_000, 16
_FIRST_STEPS = 2

Watched = tuple[Place, Part]


class Watch:
    def __init__(self, graph: Graph, is_left: IsLeft) -> None:
        self._look = methodcaller("look", is_left)
        self._allowance, self._steps = stamps.Allowance(), 0
        self._small: list[Watched] = []
        self._large: list[Watched] = []
        left = _MOST_OF_ALL
        for place in sorted(graph.places.values(), key=lambda each: each.branches):
            for part in place.parts:
                is_tiny = part.weight <= _TINY and place.branches == 1
                is_small = is_tiny or part.weight < min(left, _MOST_OF_ONE)
                (self._small if is_small else self._large).append((place, part))
                left -= (part.weight + _OVERHEAD) * is_small
        self._glanced = [each for each in self._large if type(each[1]).glance is not Part.glance]
        _for_the_unchanged([*self._small, *self._large], methodcaller("note"))

    def changed(self, *, is_last: bool) -> list[Watched]:
        """Iterators come last, as their sequences must be restored before them."""
        self._steps += 1
        _for_the_unchanged(self._small, self._look)
        _for_the_unchanged(self._glanced, methodcaller("glance"))
        if self._allowance.is_left() or is_last or self._steps <= _FIRST_STEPS:
            with self._allowance.spending():
                _for_the_unchanged(self._large, self._look)
        found = [each for some in (self._small, self._large) for each in some if each[1].is_changed]
        return sorted(found, key=lambda each: each[1].kind == "position")


def _for_the_unchanged(watched: Iterable[Watched], action: Callable[[Part], None]) -> None:
    for place, part in watched:
        try:
            if not part.is_changed:
                action(part)
        except Exception as error:
            raise paths.refusal(place.path, error) from error
