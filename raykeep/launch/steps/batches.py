"""Follows a training's place in its data loader, and brings a new loader to that place.

It notes the random generators and the samplers' counters at each epoch's start, and before each of
the last few batches. A restart passes over the earlier batches by their indices, reads the last few
again, and compares them. If they differ, as after random augmentations, it reads all of them again.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from raykeep.driver.variables import stamps
from raykeep.driver.variables.graph import Limits
from raykeep.driver.variables.replayed import Generators, States
from raykeep.state import rng

_COMPARED = 16
_READ_AHEAD = 2  # batches that a loader may have read before it gives the first
_PARTS = "base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "data_collator"
_PLAIN = type(None), bool, int, float
_COUNTERS = "counters"


@dataclass
class _Epoch:
    number: int
    start: States
    skipped: int  # by the trainer, which began from a checkpoint of its own
    taken: int  # with those
    has_ended: bool = False
    recent: deque[tuple[States, int]] = field(default_factory=deque)  # each batch's, and its hash


class Batches(Iterator[Any]):
    """Stands in for the iterator of each of the loader's epochs in turn."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._parts = loader, _parts_of(loader)
        self._base = getattr(loader, "base_dataloader", loader)  # torch's, inside accelerate's
        own = [getattr(each, "generator", None) for each in self._parts]
        self._generators = Generators([*self._parts, *own], Limits(()))
        self._built = [_counters_of(each) for each in self._parts]
        self._epochs: list[_Epoch] = []
        self._announced: tuple[int, int, States] | None = None
        self._source: Iterator[Any] = iter(())

    @property
    def has_ended(self) -> bool:
        return self._epochs[-1].has_ended

    @property
    def epoch(self) -> int:
        return self._epochs[-1].number

    @property
    def taken(self) -> int:
        return self._epochs[-1].taken

    def before_an_epoch(self, number: int, skipped: int = 0) -> None:
        """Call it before the trainer makes that epoch's iterator, which may draw a seed."""
        self._announced = number, skipped, self._generators.capture()

    def follow(self, iterator: Iterator[Any]) -> None:
        """Take the trainer's iterator, if it is that of a new epoch."""
        if self._announced is not None:
            number, skipped, before = self._announced
            start = self._capture() | ({} if inspect.isgenerator(iterator) else before)
            if self._epochs:
                self._epochs[-1].recent.clear()
            self._epochs.append(_Epoch(number, start, skipped, skipped))
            self._announced, self._source = None, iterator

    def __next__(self) -> Any:
        epoch, before = self._epochs[-1], self._capture()
        epoch.has_ended = True
        batch = next(self._source)
        epoch.has_ended = False
        epoch.taken += 1
        epoch.recent.append((before, stamps.of_item(batch)))
        if len(epoch.recent) > _COMPARED:
            epoch.recent.popleft()
        return batch

    def close(self) -> None:
        """Let go of the iterator, so that its workers end when the trainer's loop does."""
        self._source = iter(())

    def place(self) -> Any:
        return [vars(each) for each in self._epochs], self._capture()

    def go_to(self, place: Any, agree: Callable[[bool], bool]) -> bool:
        """Say whether it has found the same batches there. `agree` says if all ranks have."""
        epochs, now = place
        self._epochs = [_Epoch(**each) for each in epochs]
        self._announced, last = None, self._epochs[-1]
        ways = [(last.skipped, True)]  # from which batch, and whether after every earlier epoch
        # Only a batch shows whether persistent workers draw numbers, which run on through epochs.
        if self._has_indices and len(self._epochs) > 1 and (last.recent or not self._persists):
            ways.insert(0, (last.skipped, False))
        if self._has_indices and (first := last.taken - len(last.recent)) > last.skipped:
            ways.insert(0, (first, False))
        is_the_same = any(agree(self._read_again(*each)) for each in ways)
        self._restore(now)
        return is_the_same

    @property
    def _has_indices(self) -> bool:
        """A dispatcher has them on one rank alone, and takes several batches for each."""
        is_a_stream = getattr(self._base, "_dataset_kind", 1) == 1
        has_a_sampler = getattr(self._base, "batch_sampler", None) is not None
        return has_a_sampler and not is_a_stream and not hasattr(self._loader, "slice_fn")

    @property
    def _persists(self) -> bool:
        return bool(getattr(self._base, "persistent_workers", False))

    def _read_again(self, first: int, every_epoch: bool) -> bool:
        *earlier, last = self._epochs
        if self._persists:
            self._base._iterator = None  # which ends them
            if earlier and not every_epoch:  # they draw their seed in the first epoch alone
                self._restore(earlier[0].start)
                iter(self._base)
        for each in earlier if every_epoch else ():
            deque(self._batches_of(each, each.skipped), maxlen=0)
            if each.has_ended:
                next(self._source, None)
        found = deque(map(stamps.of_item, self._batches_of(last, first)), len(last.recent))
        # Those were read ahead under other random states, unless it has read what came before.
        unsure = _READ_AHEAD * (last.taken - len(last.recent) > last.skipped)
        return [*found][unsure:] == [digest for _, digest in last.recent][unsure:]

    def _batches_of(self, epoch: _Epoch, first: int) -> Iterator[Any]:
        """Begin that epoch again, and yield what it has given from its batch `first` on."""
        self._restore(epoch.start)
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch.number)
        skips = first if self._has_indices else 0
        if skips:  # past the loader's `__setattr__`, which forbids it
            vars(self._base)["batch_sampler"] = _Skipping(self._base, skips)
        recent = dict(enumerate(epoch.recent, epoch.taken - len(epoch.recent)))
        self._source = iter(self._loader)
        for number in range(skips, epoch.taken):
            if number in recent and number > skips:
                self._restore(recent[number][0])
            for batch in islice(self._source, 1):
                if number >= first:
                    yield batch

    def _capture(self) -> States:
        states = self._generators.capture()
        del states[rng.SETTINGS]
        pairs = zip(map(_counters_of, self._parts), self._built, strict=True)
        moved = [{n: e for n, e in now.items() if then.get(n, ...) != e} for now, then in pairs]
        return states | {_COUNTERS: moved}

    def _restore(self, states: States) -> None:
        self._generators.restore(states)
        for part, built, moved in zip(self._parts, self._built, states[_COUNTERS], strict=False):
            attributes = getattr(part, "__dict__", {})
            attributes.update({n: e for n, e in built.items() if n in _counters_of(part)} | moved)


class _Skipping:
    """Takes the place of a loader's batch sampler, until a pass has left out its first batches."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._sampler, self._count = loader, loader.batch_sampler, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0  # persistent workers' iterator uses it again
        vars(self._loader)["batch_sampler"] = self._sampler
        yield from islice(self._sampler, count, None)


def _parts_of(loader: Any) -> list[Any]:
    parts = {id(loader): loader}
    for part in (pending := [loader]):
        for each in (getattr(part, "__dict__", {}).get(name) for name in _PARTS):
            if each is not None and id(each) not in parts:
                parts[id(each)] = each
                pending.append(each)
    return pending


def _counters_of(part: Any) -> dict[str, Any]:
    """A loader's own numbers are its settings, which a restart may change."""
    attributes = getattr(part, "__dict__", {})
    is_a_loader = "num_workers" in attributes or "base_dataloader" in attributes
    return {} if is_a_loader else {n: e for n, e in attributes.items() if type(e) in _PLAIN}
