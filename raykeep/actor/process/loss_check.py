"""Refuses, by its path, whatever calls have changed and a recovery would not bring back."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from raykeep.check.look import ATOMS, Kind
from raykeep.check.losses import ADDRESS, Comparison, Loss, addresses_as_keys
from raykeep.check.paths import Path
from raykeep.check.plan import Plan
from raykeep.check.walker import NO_BOUNDS, Bounds, Built, Picture, Walker, kinds_of_change
from raykeep.state import adapters
from raykeep.state.capture import Unsaveable
from raykeep.state.gc_pause import GcPaused
from raykeep.state.surroundings import Surroundings
from raykeep.state.transient import omitted, places, transient_names
from raykeep.util.ownership import Ownership, after_each_import, global_hooks

_FIRST_SECONDS, _SHARE_OF_THE_TIME = 0.1, 0.002  # what costs little
_NAMED = 3


class LossCheck:
    """All that it takes from the capture is what the user has declared transient or registered."""

    def __init__(self, cls: type, surroundings: Surroundings) -> None:
        self._walker = Walker(Ownership(cls))
        self._is_transient = surroundings.is_transient
        self._transient_objects = surroundings.transient_objects
        self._built = Built()
        self._checked: set[object] = set()  # the kinds of change that are known to come back
        self._steps, self._began = 0, time.perf_counter()
        self._is_checked = True  # no call has run since the last look, which found no loss
        self._suspected: tuple[set[str], Built] | None = None  # paths, and how everything was then
        self._has_had_a_call = False  # in this step
        self.seconds = 0.0
        after_each_import(self._on_import)

    def _on_import(self, module: ModuleType) -> None:
        if self._built.traces and self._walker.ownership.owns(module):
            bounds = NO_BOUNDS._replace(is_transient=self._is_transient)
            self._built.add(self._walker.picture([vars(module)], bounds))

    def after_setup(self, actor: Any) -> None:
        """Note how everything is built."""
        with self._working():
            picture = self._picture(actor, bounds := self.bounds(actor))
            self._built, self._checked = Built(), set()
            self._built.add(picture)
            self._built.add_cached(picture)
            self._built.add_transients(bounds.objects.values())
            self._is_checked = not addresses_as_keys(picture, self._walker.ownership.owns)

    def note_a_call(self) -> None:
        self._is_checked, self._has_had_a_call = False, True

    def has_news_at_step_end(self, actor: Any) -> bool:
        """Look at steps 1, 2, 4, 8 and so on, and at any other where that costs little."""
        self._steps += self._has_had_a_call
        self._has_had_a_call = False
        allowed = _FIRST_SECONDS + _SHARE_OF_THE_TIME * (time.perf_counter() - self._began)
        is_due = not self._steps & (self._steps - 1) or self.seconds < allowed
        return is_due and self.has_news(actor)

    def has_news(self, actor: Any) -> bool:
        """Say whether something has changed in a new way."""
        if self._is_checked:
            return False
        with self._working():
            self._is_checked = (
                self._kinds(self._picture(actor, self.bounds(actor))) <= self._checked
            )
        return not self._is_checked

    def suspects_a_loss(self, actor: Any, prove: Callable[[], Plan | None]) -> bool:
        """Compare the state with a restore. `prove` captures the state and tries that restore."""
        plan, self._suspected = prove(), None
        if plan is None or self._is_checked:
            return False
        with self._working():
            picture = self._picture(actor, bounds := self.bounds(actor))
            kinds = self._kinds(picture)
            losses = [] if kinds <= self._checked else self._losses(actor, bounds, picture, plan)
            if losses:
                self._suspected = {str(each.path) for each in losses}, Built()
                self._suspected[1].add(picture)
            else:
                self._checked, self._is_checked = self._checked | kinds, True
        return bool(losses)

    def confirm(self, actor: Any, prove: Callable[[], Plan | None]) -> None:
        """Raise `Unsaveable` for a suspected loss that a second capture shows too.

        A thread may have changed something since the first, so only what has stood still counts.
        """
        if (plan := prove()) is None or self._suspected is None:
            return
        paths, before = self._suspected
        with self._working():
            picture = self._picture(actor, bounds := self.bounds(actor))
            found = self._losses(actor, bounds, picture, plan)
        if losses := [e for e in found if str(e.path) in paths and _is_still(e, before, picture)]:
            raise Unsaveable(_refusal(type(actor).__name__, losses))

    def _kinds(self, picture: Picture) -> set[object]:
        return kinds_of_change(picture, self._built) | {
            *addresses_as_keys(picture, self._walker.ownership.owns)
        }

    def _losses(self, actor: Any, bounds: Bounds, picture: Picture, plan: Plan) -> list[Loss]:
        roots = [(each, each, path) for each, path in self._roots(actor)]
        return list(Comparison(self._walker, bounds, picture, self._built, plan).losses(roots))

    def _roots(self, actor: Any) -> list[tuple[Any, Path]]:
        top, torch = Path(None, f"{type(actor).__name__}."), Path(None, "torch:")
        hooks = (e for e in global_hooks().items() if not self._is_transient(f"torch:{e[0]}"))
        found = [(each, torch.then(name, Kind.SCOPE)) for name, each in hooks]
        return [(each, top) for each in (actor, *self._walker.namespaces())] + found

    def _picture(self, actor: Any, bounds: Bounds) -> Picture:
        # A call may be the first to import torch, which begins with these tables empty.
        unused = [table for table in global_hooks().values() if not table]
        self._built.add(self._walker.picture(unused, bounds))
        picture = self._walker.picture([each for each, _ in self._roots(actor)], bounds)
        self._built.add_cached(picture)
        return picture

    def bounds(self, actor: Any) -> Bounds:
        names = transient_names(actor)
        own = getattr(actor, "__dict__", {})
        kept = {id(each) for name, each in own.items() if name not in names}
        values = [own.get(name) for name in names] + [place.get() for _, place in places(actor)]
        values += self._transient_objects()
        objects = {id(e): e for e in values if type(e) not in ATOMS and id(e) not in kept}
        slots = omitted(actor) | {id(each): names for each in (actor, *type(actor).__mro__)}
        return Bounds(slots, objects, self._is_transient, adapters.registered_for)

    @contextmanager
    def _working(self) -> Iterator[None]:
        began = time.perf_counter()
        with GcPaused():
            yield
        self.seconds += time.perf_counter() - began


def _is_still(loss: Loss, before: Built, after: Picture) -> bool:
    """Say whether the place of a loss has stayed the same during a capture."""
    if loss.owner not in after:  # a container that has been emptied
        return True
    is_other, names = before.changes(*after[loss.owner])
    return not is_other and loss.path.name not in names


def _refusal(actor: str, losses: list[Loss]) -> str:
    first, paths = losses[0], list(dict.fromkeys(str(each.path) for each in losses))
    others = ", ".join(paths[1:_NAMED]) + f" and {len(paths) - _NAMED} more" * (len(paths) > _NAMED)
    entries = tuple(dict.fromkeys(each.path.entry for each in losses))
    if first.why == ADDRESS:
        otherwise = "hold the object itself, its name or its index instead"
    else:
        otherwise = (
            "give its type to raykeep.register_type, or hold it in an object whose state_dict and "
            "load_state_dict cover it"
        )
    return (
        f"{first.path} {first.why}{f' (so too {others})' if others else ''}. If it is a cache, or "
        f"each process rebuilds it, write `transient = {entries[:12]!r}` in {actor}; otherwise "
        f"{otherwise}"
    )
