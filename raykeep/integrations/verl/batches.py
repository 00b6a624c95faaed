"""Stands in for verl's training loader, and brings it and the loop over epochs back on a resume.

The legacy trainer's loop is over its loader, once for each epoch, and a step may take any number
of batches. Nothing can move that loop to a later epoch. So a resumed one begins as in the first
launch, and gets no batch in the epochs that are over.
"""

from collections.abc import Callable, Iterator
from typing import Any

from raykeep import RaykeepError

_END: Any = object()
_HAS_ENDED = "_iterator_finished"  # in the state of a `StatefulDataLoader`


class Batches:
    """`on_request` is called before each batch, and says whether that is for a step."""

    def __init__(self, loader: Any, on_request: Callable[[], bool]) -> None:
        self._loader = loader
        self._on_request = on_request
        self._stored = getattr(loader, "next_iter_state", None)  # from verl's own checkpoint
        self._iterator: Any = None
        self._has_ended = False  # that iterator's epoch has
        self._is_in_an_epoch = False  # the trainer is
        self._size = 0  # of the data set, when the epoch began
        self._epoch = 0  # of the loader, counted from the run's first
        self._asked = 0  # how many epochs the trainer has begun in this launch
        self.taken = 0  # in this launch
        self.has_run_out = False  # the last request ended an epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_in_an_epoch and self._asked > self._epoch:  # it has left the last one early
            self._has_ended, self._epoch = True, self._asked
        if self._is_in_an_epoch or (self._asked >= self._epoch and not self._on_request()):
            yield from self._loader  # the trainer only looks at its data
            return
        epoch, self._asked, self._is_in_an_epoch = self._asked, self._asked + 1, True
        try:
            while self._epoch == epoch:
                if (batch := self._next()) is not _END:
                    self.has_run_out = False
                    yield batch
                    self._on_request()
            self.has_run_out = True
        finally:
            self._is_in_an_epoch = False

    def state_dict(self) -> Any:
        """Return the loader's state, for verl's own checkpoints."""
        return self.place()[0] or self._loader.state_dict()

    def place(self) -> tuple[Any, int]:
        """Return the loader's state, if it has one yet, and its epoch."""
        from torchdata.stateful_dataloader.sampler import RandomSampler

        if self._iterator is None:
            return self._stored, self._epoch
        is_shuffling = not self._has_ended and isinstance(self.sampler, RandomSampler)
        if is_shuffling and self._size != len(self.dataset):
            raise RaykeepError(
                "a step has changed the length of self.train_dataset within an epoch, and a resume "
                "would shuffle that epoch in another way. Change it between two epochs, or give "
                "the loader a sampler whose state_dict has its order"
            )
        return self._iterator.state_dict() | {_HAS_ENDED: self._has_ended}, self._epoch

    def go_to(self, state: Any, epoch: int) -> None:
        self._stored, self._epoch = state, epoch

    def drop(self, count: int) -> None:
        for _ in range(count):
            if self._next() is _END:
                self._next()

    def _next(self) -> Any:
        if self._iterator is None or self._has_ended:
            self._iterator, self._has_ended = self._open(), False
        batch = next(self._iterator, _END)
        if batch is _END:
            self._has_ended, self._epoch = True, self._epoch + 1
        else:
            self.taken += 1
        return batch

    def _open(self) -> Any:
        import torch

        stored, self._stored = self._stored, None
        self._size = len(self.dataset)
        if stored is not None:
            self._loader.load_state_dict(stored | {_HAS_ENDED: False})
            # A new iterator draws a seed, which an undisturbed run does only at an epoch's start.
            with torch.random.fork_rng(devices=[]):
                restored = iter(self._loader)
            if not has_ended(stored):
                return restored
        return iter(self._loader)


def has_ended(state: Any) -> bool:
    """Say whether a loader with this state begins a new epoch."""
    return bool(state and state.get(_HAS_ENDED))
