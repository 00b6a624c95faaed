"""Takes a fixed sample of each tensor and array, at a cost that does not grow with its size."""

import marshal
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy
import xxhash

from raykeep.state.trees import Fingerprint, Path
from raykeep.util.imported import imported
from raykeep.util.log import ignored

ELEMENTS = 32
_WHOLE_BYTES = 1 << 20  # of an attribute's host tensors, which are also hashed whole


class Sample(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes
    is_learned: bool  # it belongs to a module or an optimizer
    on_device: bool
    # If it was small enough, a hash of all of it, and the sum of a floating-point one.
    whole: int | None = None
    total: float | None = None

    def is_same(self, other: "Sample") -> bool:
        hashes = {self.whole, other.whole} - {None}
        return self[:3] == other[:3] and len(hashes) < 2

    @classmethod
    def decode(cls, data: bytes) -> "Sample":
        return cls(*marshal.loads(data))


def contents(sample: bytes) -> object:
    """Return what is equal for two samples of the same tensor, wherever it was found."""
    return Sample.decode(sample)[:3]


def _spacing(size: int) -> tuple[int, int]:
    """Return how many elements to take, and how far apart. An odd step visits every column."""
    if size <= ELEMENTS:
        return size, 1
    return ELEMENTS, ((size - 1) // (ELEMENTS - 1) - 1) | 1


def device_is_busy() -> bool:
    """Say whether a sample would have to wait for kernels that are still queued."""
    torch = imported("torch")
    return bool(torch and torch.cuda.is_initialized() and not torch.cuda.current_stream().query())


class Sampler:
    """Collects tensors, and then reads those of each device and type in one copy."""

    def __init__(self) -> None:
        self._done: Fingerprint = {}
        self._views: dict[Any, list[tuple[Any, ...]]] = defaultdict(list)
        self._room = _WHOLE_BYTES
        self.has_failed = False  # to read some tensor

    def next_attribute(self) -> None:
        self._room = _WHOLE_BYTES

    def add_array(self, path: Path, array: Any, is_learned: bool) -> None:
        count, step = _spacing(array.size)
        data = numpy.asarray(array).flat[: count * step : step].tobytes()
        whole = self._whole(array) if self._fits(array.size, array.nbytes) else ()
        fields = str(array.dtype), array.shape, data, is_learned, False, *whole
        self._done[(None, *path)] = marshal.dumps(fields, 2)

    def add_tensor(self, path: Path, tensor: Any, is_learned: bool) -> None:
        """Call it without autograd. One that is sparse, or has no memory, is left out."""
        if not self._views and device_is_busy():
            # An offload with `non_blocking` may not have brought a host tensor's bytes yet.
            imported("torch").cuda.current_stream().synchronize()
        count, step = _spacing(size := tensor.numel())
        try:
            if tensor.is_contiguous():
                view = tensor.as_strided((count,), (step,))
            elif not tensor.untyped_storage().nbytes():  # freed, as FSDP does
                return
            else:
                places = imported("torch").arange(count, device=tensor.device) * step
                view = tensor.take(places)
            dtype, whole = tensor.dtype, ()
            if self._fits(size, size * dtype.itemsize) and tensor.is_cpu:
                is_narrow = dtype.is_floating_point and dtype.itemsize < 4
                whole = self._whole((tensor.float() if is_narrow else tensor).numpy(force=True))
        except (RuntimeError, TypeError) as error:
            ignored(error)
            self.has_failed = True
            return
        entry = path, view, tuple(tensor.shape), count, is_learned, whole
        self._views[tensor.device, dtype].append(entry)

    def _fits(self, size: int, nbytes: int) -> bool:
        if size <= ELEMENTS or nbytes > self._room:
            return False
        self._room -= nbytes
        return True

    @staticmethod
    def _whole(array: Any) -> Any:
        flat, total = numpy.ascontiguousarray(array).reshape(-1), None
        if flat.dtype.kind == "f":
            total = float(numpy.add.reduce(flat, dtype=numpy.float64))
        finite = total if total is not None and math.isfinite(total) else None
        return xxhash.xxh3_64_intdigest(flat.view(numpy.uint8).data), finite

    def finish(self) -> Fingerprint:
        for (device, dtype), entries in self._views.items():
            try:
                self._read(device, dtype, entries)
            except (RuntimeError, TypeError) as error:  # a type that torch cannot join
                ignored(error)
                self.has_failed = True
        return self._done

    def _read(self, device: Any, dtype: Any, entries: list[tuple[Any, ...]]) -> None:
        torch, name, at = imported("torch"), str(dtype).removeprefix("torch."), 0
        joined = torch.cat([entry[1] for entry in entries]).cpu()
        data = joined.view(torch.uint8).numpy().tobytes() if joined.numel() else b""
        width, on_device = dtype.itemsize, device.type != "cpu"
        for path, _, shape, count, is_learned, whole in entries:
            own, at = data[at : at + count * width], at + count * width
            fields = name, shape, own, is_learned, on_device, *whole
            self._done[(None, *path)] = marshal.dumps(fields, 2)
