"""Tries a `load_state_dict` on a shadow: a copy of the object that shares nothing with it.

To stay within the budget, a large tensor is replaced by one on the meta device. What cannot be
copied, such as a socket or a handle, is replaced by a stand-in whose use ends the trial undecided.
"""

import io
import logging
import pickle
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import numpy
import ray
from ray.actor import ActorHandle

from raykeep import pickling
from raykeep.calls.handle import GroupHandle, Handle, RemoteMethod
from raykeep.calls.script_classes import ByValuePickler
from raykeep.imported import imported
from raykeep.log import ignored
from raykeep.state import fsdp
from raykeep.state.attributes import ATOMS, LOCKS, assign, attributes_of, is_stageable

_LARGEST_COPY = 1 << 20
_REMOTE = ray.ObjectRef, ActorHandle, Handle, GroupHandle, RemoteMethod


class _Undecided(BaseException):
    """Not an `Exception`, so that the code under trial does not catch it."""


class _StandIn:
    def _give_up(self, *_: Any, **__: Any) -> NoReturn:
        raise _Undecided

    __getattr__ = __setattr__ = __call__ = __enter__ = __exit__ = _give_up
    __iter__ = __next__ = __getitem__ = __setitem__ = __len__ = _give_up


def error_in_shadow(
    load: Callable[[Any, Any], object], value: Any, state: Any, budget: int, *, is_rank: bool
) -> Exception | None:
    """Return the error that `load(value, state)` would raise, if a trial shows one."""
    copier = _Copier(budget // 4)
    try:
        shadows = copier.copy(value), copier.copy(state)
    except (Exception, _Undecided) as error:
        ignored(error)
        return None
    try:
        with warnings.catch_warnings(), _without_collectives() if is_rank else nullcontext():
            warnings.simplefilter("ignore")
            load(*shadows)
    except _Undecided as error:
        ignored(error)
    except Exception as error:
        text = str(error).lower()
        is_ours = isinstance(error, AssertionError | NotImplementedError) or "meta" in text
        if not (copier.is_lossy and (is_ours or _StandIn.__name__.lower() in text)):
            return error
    return None


def _without_collectives() -> AbstractContextManager[Any]:
    """End the trial at a collective, which a peer whose trial has ended would never join."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in op.namespace:
                raise _Undecided
            return op(*args, **kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


class _Copier:
    """Copies through a pickle. `room` bounds its bytes and those of the tensors that it clones."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._replacements: dict[int, tuple[Any, Any]] = {}  # with the original, to hold its id
        self._storages: dict[int, Any] = {}
        self._stream = io.BytesIO()
        self.is_lossy = False

    def write(self, data: Any) -> None:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise _Undecided
        self._stream.write(data)

    def copy(self, value: Any) -> Any:
        self._stream = io.BytesIO()
        _Pickler(self).dump(value)
        self._stream.seek(0)
        return _Unpickler(self._stream, self._replacements).load()

    def replaced(self, value: Any) -> int | None:
        """Return the key of what takes the place of `value`, or None if it is to be pickled."""
        if id(value) not in self._replacements:
            if (replacement := self._replacement(value)) is None:
                return None
            self._replacements[id(value)] = replacement, value
        return id(value)

    def _replacement(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return None if value.__closure__ else value
        if isinstance(value, type | ModuleType | Enum | logging.Logger):
            return value
        if fsdp.is_process_group(value):
            return value
        if isinstance(value, LOCKS):
            return threading.RLock()
        if is_stageable(value):
            return self._tensor(value)
        if isinstance(value, numpy.ndarray) and value.nbytes > _LARGEST_COPY:
            self.is_lossy = True
            one = numpy.zeros(1, value.dtype)
            return numpy.lib.stride_tricks.as_strided(one, value.shape, (0,) * value.ndim)
        torch = imported("torch")
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        if is_tensor or isinstance(value, _REMOTE) or hasattr(type(value), "__del__"):
            self.is_lossy = True
            return _StandIn()
        return None

    def _tensor(self, tensor: Any) -> Any:
        import torch

        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            if storage.nbytes() <= min(_LARGEST_COPY, self._room // 2):
                self._room -= storage.nbytes()
                self._storages[storage._cdata] = storage.clone()
            else:
                self.is_lossy = True
                meta = torch.UntypedStorage(storage.nbytes(), device="meta")
                self._storages[storage._cdata] = meta
        storage = self._storages[storage._cdata]
        shadow = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        shadow.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        shadow = torch.Tensor._make_subclass(type(tensor), shadow, tensor.requires_grad)
        for name, member in vars(tensor).items():
            self.is_lossy |= type(member) not in ATOMS
            vars(shadow)[name] = member if type(member) in ATOMS else _StandIn()
        return shadow


class _Pickler(ByValuePickler):
    def __init__(self, copier: _Copier) -> None:
        self._copier = copier
        super().__init__(copier, protocol=5)

    def persistent_id(self, value: Any) -> int | None:
        return self._copier.replaced(value)

    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        if isinstance(value, FunctionType) or cls in self.dispatch_table:
            return super().reducer_override(value)
        if cls.__new__ is object.__new__ and cls.__dictoffset__:  # whatever `__getstate__` drops
            return object.__new__, (cls,), attributes_of(value), None, None, assign
        try:
            return value.__reduce_ex__(5)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            ignored(error)
            self._copier.is_lossy = True
            return _StandIn, ()


class _Unpickler(pickling.Unpickler):
    def __init__(self, stream: io.BytesIO, replacements: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(stream)
        self._replacements = replacements

    def persistent_load(self, stand_in: Any) -> Any:
        return self._replacements[stand_in][0]
