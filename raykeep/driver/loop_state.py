"""Defines the two kinds of driver state that raykeep itself offers: a held value, and epochs."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.console import say
from raykeep.errors import RaykeepError
from raykeep.state import fingerprint, rng


class Held:
    """What `run.hold` returns. Its `value` is stored with each finished step."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]


class Epochs:
    """Goes through a loader again and again, and after a resume goes on in the middle of an epoch.

    A loader with no `state_dict` is brought there by reading that epoch's first batches again, with
    the random generators as they were when it began.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._epoch = self._taken = 0
        self._start: tuple[rng.RngStates, list[Any]] = {}, []
        self._last: object = None  # the fingerprint of the last batch
        self._batches: Iterator[Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        own = self._loader.state_dict() if is_stateful(self._loader) and self._taken else None
        return {"place": (self._epoch, self._taken, self._start, self._last), "loader": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._taken, self._start, self._last = state["place"]
        if state["loader"] is not None:
            self._loader.load_state_dict(state["loader"])

    def next(self) -> tuple[int, Any]:
        """Return the next batch, after the number of its epoch."""
        if self._batches is None:
            self._batches = self._resume() if self._taken else self._begin()
        for batch in self._batches:
            self._taken += 1
            self._last = None if is_stateful(self._loader) else fingerprint.of_value("", batch)
            return self._epoch, batch
        if self._taken != len(self._loader):
            raise RaykeepError(
                f"the loader gave {self._taken} batches in epoch {self._epoch}, and its len() is "
                f"{len(self._loader)}"
            )
        self._epoch, self._taken, self._batches = self._epoch + 1, 0, None
        return self.next()

    def _parts(self) -> list[Any]:
        batch_sampler = getattr(self._loader, "batch_sampler", None)
        samplers = (getattr(each, "sampler", None) for each in (self._loader, batch_sampler))
        return list({id(each): each for each in (self._loader, batch_sampler, *samplers)}.values())

    def _generators(self) -> list[Any]:
        found = (getattr(each, "generator", None) for each in self._parts())
        return [each for each in found if hasattr(each, "get_state")]

    def _iterate(self) -> Iterator[Any]:
        for each in self._parts():
            if hasattr(each, "set_epoch"):
                each.set_epoch(self._epoch)
        batches: Iterable[Any] = self._loader
        return iter(batches)

    def _begin(self) -> Iterator[Any]:
        self._start = rng.capture(), [each.get_state() for each in self._generators()]
        return self._iterate()

    def _resume(self) -> Iterator[Any]:
        now, (generators, own) = rng.capture(), self._start
        if is_stateful(self._loader):
            batches = self._iterate()
        else:
            rng.restore(generators)
            for each, state in zip(self._generators(), own, strict=False):
                each.set_state(state)
            batches = self._iterate()
            last = next(itertools.islice(batches, self._taken - 1, None), None)
            if fingerprint.of_value("", last) != self._last:
                say(
                    f"warning: the loader's batch {self._taken - 1} of epoch {self._epoch} is not "
                    "the one that it gave at first. Unless it only draws random numbers for each "
                    "batch, this epoch now has another order: give it a state_dict"
                )
        rng.restore(now)
        return batches
