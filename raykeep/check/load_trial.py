"""Tries a `load_state_dict` on a copy of its object, to see whether it raises and what it sets.

To stay within the budget, a large tensor is replaced by one on the meta device. What cannot be
copied, such as a socket or a handle, is replaced by a stand-in. The trial ends undecided where the
code uses a stand-in, or where an operation fails on such a tensor.
"""

import io
import logging
import pickle
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy
import ray
from ray.actor import ActorHandle

from raykeep.calls.handle import GroupHandle, Handle, RemoteMethod
from raykeep.calls.script_classes import ByValuePickler
from raykeep.check.look import ATOMS, dict_of
from raykeep.util import pickling
from raykeep.util.imported import imported
from raykeep.util.log import ignored

_LOCKS = type(threading.Lock()), type(threading.RLock())
_LARGEST_COPY = 1 << 20
_REMOTE = ray.ObjectRef, ActorHandle, Handle, GroupHandle, RemoteMethod


class _Undecided(BaseException):
    """Not an `Exception`, so that the code under trial does not catch it."""


class _StandIn:
    def _give_up(self, *_: Any, **__: Any) -> NoReturn:
        raise _Undecided

    __getattr__ = __setattr__ = __call__ = __enter__ = __exit__ = _give_up
    __iter__ = __next__ = __getitem__ = __setitem__ = __len__ = _give_up


class Tried(NamedTuple):
    error: Exception | None = None
    untouched: Collection[str] = ()  # of the attributes that were watched


def try_load(
    load: Callable[[Any, Any], object],
    value: Any,
    state: Any,
    *,
    watched: Collection[str],
    budget: int,
    is_rank: bool,
) -> Tried:
    """Find what `load(value, state)` raises, and which `watched` attributes it leaves alone."""
    copier, attributes = _Copier(budget // 4), dict_of(value) or {}
    stand_ins = {
        name: copier.stand_in_for(attributes[name]) for name in attributes.keys() & watched
    }
    try:
        copy, copied_state = copier.copy(value), copier.copy(state)
    except (Exception, _Undecided) as error:
        ignored(error)
        return Tried()
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            if imported("torch"):
                stack.enter_context(_without_values())
            if is_rank:
                stack.enter_context(_without_collectives())
            load(copy, copied_state)
    except _Undecided as error:
        ignored(error)
        return Tried()
    except Exception as error:
        return Tried(None if isinstance(error, tuple(copier.may_cause)) else error)
    now = dict_of(copy) or {}
    return Tried(None, [name for name, each in stand_ins.items() if now.get(name) is each])


def _without_values() -> AbstractContextManager[Any]:
    """End the trial at an operation that fails on a tensor which has no values."""
    import torch
    from torch.utils._pytree import tree_leaves

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            try:
                return op(*args, **kwargs or {})
            except Exception:
                given = tree_leaves((args, kwargs))
                if any(isinstance(each, torch.Tensor) and each.is_meta for each in given):
                    raise _Undecided from None
                raise

    return Mode()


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
        # The errors that right code may raise over what has been replaced.
        self.may_cause: set[type[Exception]] = set()

    def stand_in_for(self, value: Any = None) -> _StandIn:
        self.may_cause |= {AssertionError, TypeError}
        stand_in = _StandIn()
        if value is not None:
            self._replacements[id(value)] = stand_in, value
        return stand_in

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
        if any(each.__name__ in ("ProcessGroup", "DeviceMesh") for each in type(value).__mro__):
            return value
        if isinstance(value, _LOCKS):
            return threading.RLock()
        if isinstance(value, numpy.ndarray) and value.nbytes > _LARGEST_COPY:
            self.may_cause |= {AssertionError, ValueError}
            one = numpy.zeros(1, value.dtype)
            return numpy.lib.stride_tricks.as_strided(one, value.shape, (0,) * value.ndim)
        torch = imported("torch")
        is_tensor = torch is not None and isinstance(value, torch.Tensor)
        if is_tensor and _is_dense(value):
            return self._tensor(value)
        if is_tensor or isinstance(value, _REMOTE) or hasattr(type(value), "__del__"):
            return self.stand_in_for()
        return None

    def _tensor(self, tensor: Any) -> Any:
        import torch

        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            if storage.nbytes() <= min(_LARGEST_COPY, self._room // 2):
                self._room -= storage.nbytes()
                self._storages[storage._cdata] = storage.clone()
            else:
                self.may_cause.add(AssertionError)
                meta = torch.UntypedStorage(storage.nbytes(), device="meta")
                self._storages[storage._cdata] = meta
        storage = self._storages[storage._cdata]
        shadow = torch.empty(0, dtype=tensor.dtype, device=storage.device)
        shadow.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        shadow = torch.Tensor._make_subclass(type(tensor), shadow, tensor.requires_grad)
        for name, member in vars(tensor).items():
            vars(shadow)[name] = member if type(member) in ATOMS else self.stand_in_for()
        return shadow


def _is_dense(tensor: Any) -> bool:
    from raykeep.checkpoint.tensors import why_not_stageable

    return not imported("torch").nn.parameter.is_lazy(tensor) and not why_not_stageable(tensor)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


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
        has_slots = any(vars(each).get("__slots__") for each in cls.__mro__)
        if cls.__new__ is object.__new__ and (own := dict_of(value)) is not None and not has_slots:
            return object.__new__, (cls,), dict(own), None, None, _set_attributes  # all of them
        try:
            return value.__reduce_ex__(5)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            ignored(error)
            self._copier.stand_in_for()
            return _StandIn, ()


class _Unpickler(pickling.Unpickler):
    def __init__(self, stream: io.BytesIO, replacements: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(stream)
        self._replacements = replacements

    def persistent_load(self, stand_in: Any) -> Any:
        return self._replacements[stand_in][0]
