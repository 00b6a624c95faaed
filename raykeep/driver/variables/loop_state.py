"""Defines the kinds of driver state that raykeep itself offers: plain values, and epochs."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy

from raykeep.checkpoint.stateful import is_stateful
from raykeep.driver.console import say
from raykeep.driver.variables import parts, stamps
from raykeep.driver.variables.graph import Limits
from raykeep.driver.variables.outside import is_loader, is_mutable
from raykeep.driver.variables.replayed import Generators, States
from raykeep.errors import RaykeepError, Refused
from raykeep.state import adapters, fingerprint, rng
from raykeep.upgrades import driver_state
from raykeep.util.imported import imported


class InPlace:
    """Gives a `state_dict` to a container, an array or a random generator."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def takes(value: Any) -> bool:
        is_plain = isinstance(value, dict | list | set | deque | bytearray | numpy.ndarray)
        return is_plain or stamps.is_tensor(value) or stamps.is_random(value)

    def state_dict(self) -> dict[str, Any]:
        way = adapters.for_generator(self.value)
        return {"value": way.save(self.value) if way else self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if stamps.is_random(self.value):
            parts.RandomState(self.value).restore(state["value"])
        elif not _copy_into(self.value, state["value"]):
            raise Refused(
                f"the run has kept {_kind_of(state['value'])} where the script now keeps "
                f"{_kind_of(self.value)}; put that back, or choose a new run folder"
            )


def _kind_of(value: Any) -> str:
    shape = f" of {value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return f"a {type(value).__qualname__}{shape}"


def _copy_into(own: Any, stored: Any) -> bool:
    """Make an object like another, in place. False if they are of different kinds."""
    if own is stored:  # a mapped file's array
        return True
    if _kind_of(own) != _kind_of(stored):
        return False
    if way := adapters.for_generator(own):
        parts.RandomState(own).restore(way.save(stored))
    elif isinstance(own, numpy.ndarray) and own.flags.writeable:
        own[...] = stored
    elif stamps.is_tensor(own):
        own.data.copy_(stored)
    elif is_stateful(own):
        own.load_state_dict(stored.state_dict())
    elif isinstance(own, dict | list | set | deque | bytearray):
        parts.fill(own, stored)
    elif is_mutable(own) and (part := parts.Attributes(own)).read():
        for name, value in (
            dict.fromkeys(part.read(), parts.ABSENT) | parts.Attributes(stored).read()
        ).items():
            part.put(name, value)
    else:
        return False
    return True


class Held:
    """What `run.hold` returns. Its `value` is stored with each finished step.

    Until the script assigns another, it stays the object that it was given, through a resume too.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._first = value if InPlace.takes(value) or is_mutable(value) else None

    def state_dict(self) -> dict[str, Any]:
        is_replaced = self._first is not None and self.value is not self._first
        return {"value": self.value} | ({"is_replaced": True} if is_replaced else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_same = self._first is not None and "is_replaced" not in state
        is_same = is_same and _copy_into(self._first, state["value"])
        self.value = self._first if is_same else state["value"]


class Epochs:
    """Goes through a loader again and again, and after a resume goes on in the middle of an epoch.

    A loader with no `state_dict` is brought there by reading that epoch's first batches again, with
    the random generators as they were when it began. The last of those must be what it was, unless
    `may_differ`.
    """

    def __init__(self, loader: Any, *, may_differ: bool = False) -> None:
        self._loader, self._may_differ = loader, may_differ
        # accelerate's loaders have a `state_dict` that works only with this option.
        self._has_state = is_stateful(loader) and getattr(loader, "use_stateful_dataloader", True)
        self._epoch = self._taken = 0
        self._start: States = {}  # as this epoch began
        self._last: object = None  # the fingerprint of the last batch
        self._states: dict[str, States] = {}  # as the first epoch and the last batch began, and now
        self._batches: Iterator[Any] | None = None
        self._random = Generators([*self._parts(), *self._generators()], Limits(()))

    def state_dict(self) -> dict[str, Any]:
        own = self._loader.state_dict() if self._has_state and self._taken else None
        now = {} if self._batches is None else {"now": self._random.capture_own()}
        return {
            "place": (self._epoch, self._taken, self._start, self._last),
            "loader": own,
            "states": {} if self._has_state else self._states | now,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = driver_state.epochs(state, self._generators(), self._random.capture_own)
        self._epoch, self._taken, self._start, self._last = state["place"]
        self._states = dict(state["states"])
        if state["loader"] is not None:
            self._loader.load_state_dict(state["loader"])

    def next(self) -> tuple[int, Any]:
        """Return the next batch, after the number of its epoch."""
        if self._batches is None:
            self._batches = self._resume() if self._taken else self._begin()
        before = self._random.capture()
        for batch in self._batches:
            self._taken += 1
            if not self._has_state:
                self._last = fingerprint.of_value("", batch)
                moved = rng.changes(self._random.capture(), before)
                self._states["last"] = {key: before[key] for key in moved.keys() & before.keys()}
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

    def _iterate(self, epoch: int) -> Iterator[Any]:
        for each in self._parts():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        batches: Iterable[Any] = self._loader
        return iter(batches)

    @property
    def _is_persistent(self) -> bool:
        return is_loader(self._loader) and bool(self._loader.persistent_workers)

    def _begin(self) -> Iterator[Any]:
        self._start = self._random.capture()
        if self._is_persistent and not self._epoch:
            self._states["first"] = self._start
        return self._iterate(self._epoch)

    def _resume(self) -> Iterator[Any]:
        now = rng.capture() | self._states.get("now", {})
        if self._has_state:
            batches = self._iterate(self._epoch)
        else:
            batches, last = self._read_again(every_epoch=False)
            if last != self._last:
                batches, again = self._read_again(every_epoch=self._is_persistent)
                if again != self._last:
                    self._on_another_batch(is_noisy=again != last or "last" not in self._states)
        self._random.restore(now)
        return batches

    def _read_again(self, *, every_epoch: bool) -> tuple[Iterator[Any], object]:
        """Return this epoch's iterator at its place, and the fingerprint of its last batch.

        Persistent workers draw their seed in the first epoch alone, which moves that epoch's
        shuffle. Their own generators then run on from epoch to epoch.
        """
        if every_epoch:
            self._loader._iterator = None  # which ends its workers
        if self._is_persistent and self._epoch:
            self._random.restore(self._states.get("first", self._start))
            for epoch in range(self._epoch if every_epoch else 1):
                deque(itertools.islice(self._iterate(epoch), None if every_epoch else 0), maxlen=0)
        self._random.restore(self._start)
        batches = self._iterate(self._epoch)
        deque(itertools.islice(batches, self._taken - 1), maxlen=0)
        self._random.restore(self._states.get("last", {}))
        return batches, fingerprint.of_value("", next(batches, None))

    def _on_another_batch(self, *, is_noisy: bool) -> None:
        text = (
            f"the loader's batch {self._taken - 1} of epoch {self._epoch} is not the one that it "
            "gave at first"
        )
        if is_noisy and self._has_a_known_order():
            say(f"warning: {text}. The order is the same, but its data set draws random numbers")
        elif self._may_differ:
            say(f"warning: {text}, so this epoch may now have another order")
        else:
            raise Refused(
                f"{text}, so this epoch would repeat some samples and drop others. Build the "
                "loader as it was, with a fixed seed for any shuffle before the loop. To go on in "
                "another order, write `run.transient('run.epochs')` before the loop"
            )

    def _has_a_known_order(self) -> bool:
        """Say whether torch's own samplers decide the order, from the states that were restored."""
        loader = self._loader
        if not is_loader(loader) or isinstance(
            loader.dataset, imported("torch.utils.data").IterableDataset
        ):
            return False
        samplers = (each for each in self._parts()[1:] if each is not None)
        return all(type(each).__module__.startswith("torch.") for each in samplers)
