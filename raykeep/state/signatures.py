"""Hashes any value whole, to tell later in the same process whether it has changed."""

import io
import pickle
from collections.abc import Collection, Mapping
from types import (
    BuiltinFunctionType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    ModuleType,
    UnionType,
)
from typing import Any, NamedTuple

import numpy
import xxhash

from raykeep.checkpoint.sharded import local_of
from raykeep.state import libraries
from raykeep.state.attributes import (
    LOCKS,
    attributes_but,
    dropped_by_pickle,
    is_stageable,
    kind_of,
)
from raykeep.state.mappings import Mappings
from raykeep.util.imported import imported
from raykeep.util.log import ignored
from raykeep.util.ownership import is_of_the_process, is_user_code, module_of

_UNCHANGING = "pyarrow."  # its tables are immutable, and may be larger than memory
_CODE = type, FunctionType, ModuleType, MappingProxyType, property, staticmethod, classmethod
_ANNOTATIONS = GenericAlias, UnionType
_IN_MEMORY = io.StringIO, io.BytesIO
_HARMLESS = "logging.", "typing.", "_abc."
_ELEMENTS_AT_ONCE = 1 << 20
_OF_A_PARAMETER = 4096  # the elements that are hashed of a larger one, beside its version


class Signature(NamedTuple):
    hash: int
    size: int  # in bytes
    is_opaque: bool  # it holds something whose contents cannot be read, such as an open file


def signature(
    value: Any,
    stops: Collection[int],
    omitted: Mapping[int, set[Any]],
    *,
    samples_weights: bool = False,
) -> Signature:
    """It does not look into the objects whose ids are in `stops`, or at `omitted` attributes.

    `samples_weights` is for a model that a digest covers, and that is too large to hash twice.
    """
    if id(value) in stops:
        return Signature(id(value), 0, False)
    signer = _Signer(stream := _Hashed(), stops, omitted)
    signer.samples_weights = samples_weights
    try:
        signer.dump(value)
    except Exception as error:  # it is nested too deeply, or a thread has changed it
        ignored(error)
        return Signature(0, stream.size, True)
    return Signature(stream.hashed.intdigest(), stream.size, signer.is_opaque)


class _Hashed:
    def __init__(self) -> None:
        self.hashed, self.size = xxhash.xxh3_64(), 0

    def write(self, data: Any) -> None:
        self.hashed.update(data)
        self.size += memoryview(data).nbytes


class _Signer(pickle.Pickler):
    def __init__(
        self, stream: _Hashed, stops: Collection[int], omitted: Mapping[int, set[Any]]
    ) -> None:
        super().__init__(stream, protocol=4)
        self._stream, self._stops, self._omitted = stream, stops, omitted
        self._mappings = Mappings()
        self.is_opaque = self.samples_weights = False

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        cls: Any = type(value)
        torch = imported("torch")
        if id(value) in self._stops or _is_constant(value):
            return _with(id(value))
        if is_of_the_process(cls) or (issubclass(cls, io.IOBase) and cls not in _IN_MEMORY):
            self.is_opaque |= cls not in LOCKS and not module_of(cls).startswith(_HARMLESS)
            return _with(id(value))
        if torch is not None and issubclass(cls, torch.Tensor):
            return _with(self._of_tensor(value))
        if issubclass(cls, numpy.ndarray) and not value.dtype.hasobject:
            return _with(self._of_array(value))
        if cls.__new__ is object.__new__ and (is_user_code(cls) or kind_of(value)):
            return _with(self._attributes(value))  # with whatever its `__getstate__` drops
        try:
            reduced = value.__reduce_ex__(4)
        except Exception as error:
            ignored(error)
            self.is_opaque = True
            return _with(id(value), self._attributes(value))
        if isinstance(reduced, str):
            return _with(reduced)
        dropped = [vars(value)[name] for name in sorted(dropped_by_pickle(value))]
        return _with(id(cls), dropped, *reduced[1:3], *(list(each or ()) for each in reduced[3:5]))

    def _attributes(self, value: Any) -> Any:
        return id(type(value)), attributes_but(value, self._omitted)

    def _of_array(self, array: Any) -> Any:
        if not self._mappings.is_read_only(array, larger_than=_ELEMENTS_AT_ONCE):
            plain = numpy.asarray(array)
            flat = plain.reshape(-1, order="A") if plain.flags.forc else plain.flat
            for at in range(0, plain.size, _ELEMENTS_AT_ONCE):
                self._stream.write(flat[at : at + _ELEMENTS_AT_ONCE].view(numpy.uint8).data)
        return array.shape, array.dtype.str, getattr(array, "__dict__", {}).get("_mask")

    def _of_tensor(self, tensor: Any) -> Any:
        import torch

        from raykeep.checkpoint.tensors import await_transfers, memory_of

        local, version = local_of(libraries.own_shard(tensor)), None
        if not is_stageable(local) or not local.untyped_storage().nbytes():
            return id(tensor), not tensor.is_inference() and tensor._version
        await_transfers(local)
        flat = local.detach().reshape(-1)
        is_a_weight = isinstance(tensor, torch.nn.Parameter) and len(flat) > _OF_A_PARAMETER
        if is_a_weight and self.samples_weights:
            flat, version = flat[:: len(flat) // _OF_A_PARAMETER | 1], tensor._version
        self._stream.size += local.nbytes - flat.nbytes
        if not self._mappings.is_read_only(local, larger_than=_ELEMENTS_AT_ONCE):
            for piece in flat.split(_ELEMENTS_AT_ONCE):
                self._stream.write(memory_of(piece.cpu().contiguous()))
        form = str(tensor.dtype), str(tensor.device), tuple(tensor.shape), tensor.requires_grad
        return form, version, tensor.grad if tensor.is_leaf else None, self._attributes(tensor)


def _is_constant(value: Any) -> bool:
    cls = type(value)
    if cls is BuiltinFunctionType:  # a function, or else a method that holds its object
        return isinstance(value.__self__, ModuleType | type | None)
    is_code = issubclass(cls, _CODE + _ANNOTATIONS) or cls.__name__.endswith("_descriptor")
    return is_code or module_of(cls).startswith(_UNCHANGING)


def _with(*contents: Any) -> tuple[Any, ...]:
    """Reduce to a blank with these contents as its state, so that they may refer back to it."""
    return object, (), contents
