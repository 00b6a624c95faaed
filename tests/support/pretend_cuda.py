"""A stand-in for CUDA's streams, on which work is done as late as CUDA would be allowed to do it.

A tensor from `on_device` says that it is on a GPU. What changes it, and a `non_blocking` copy from
it, is queued on the thread's current stream, and runs only when something waits for that stream.
So a missing wait gives wrong bytes every time. `torch.cuda.stream` is the installed torch's own.
"""

import threading
from collections import deque
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from packaging.version import Version

from raykeep.checkpoint import tensors

DEVICE = torch.device("cuda", 0)
_lock = threading.RLock()


def plain(value):
    """The same memory, as the host sees it at this moment."""
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(torch.Tensor) if isinstance(value, DeviceTensor) else value


class Stream:
    """As `torch.cuda.Stream`, less its `with`."""

    device = DEVICE

    def __init__(self, device=None):
        self._queue, self._queued = deque(), 0

    def put(self, work):
        with _lock:
            self._queue.append(work)
            self._queued += 1

    def _run_until(self, count):
        with _lock, torch.inference_mode():
            while self._queued - len(self._queue) < count:
                self._queue.popleft()()

    def record_event(self):
        count = self._queued
        return SimpleNamespace(synchronize=lambda: self._run_until(count))

    def wait_stream(self, other):
        self.put(other.record_event().synchronize)

    def synchronize(self):
        self._run_until(self._queued)

    def query(self):
        return not self._queue


class _EnteredByOne(Stream):
    """It keeps the stream to go back to on itself, and refuses to be entered twice."""

    is_reentrant = False

    def __init__(self, device=None):
        super().__init__()
        self._before = []

    def __enter__(self):
        if self._before and not self.is_reentrant:
            raise RuntimeError("Stream's context should not be initialized.")
        self._before.append(torch.cuda.current_stream())
        torch.cuda.set_stream(self)
        return self

    def __exit__(self, *_):
        torch.cuda.set_stream(self._before.pop())


class _Reentrant(_EnteredByOne):
    is_reentrant = True


# `torch.Stream` and its subclass `torch.cuda.Stream`, from each release of torch on.
STREAMS = {"2.6": Stream, "2.7": _EnteredByOne, "2.11": _Reentrant}
INSTALLED = [each for each in STREAMS if Version(each) <= Version(torch.__version__)][-1]


class DeviceTensor(torch.Tensor):
    is_cuda, is_cpu, device = True, False, DEVICE

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "copy_":
            return Cuda.running.copy(*args, **kwargs)
        if name.endswith("_") and not name.startswith("_"):
            torch.cuda.current_stream().put(lambda: function(*map(plain, args), **kwargs))
            return args[0]
        assert name not in ("numpy", "tolist", "item", "cpu", "to"), f"the stand-in lacks {name}"
        return super().__torch_function__(function, types, args, kwargs)


def on_device(tensor):
    return tensor.clone().as_subclass(DeviceTensor)


class Cuda(ExitStack):
    """Patches torch, while it is entered, to behave as that `release` does beside a GPU."""

    running = None

    def __init__(self, release=INSTALLED):
        super().__init__()
        self.Stream = STREAMS[release]
        self.default_stream = self.Stream()
        self.pinned = {}  # sizes, by address
        self.refuses_to_pin = False
        self.before_a_copy = lambda: None
        self._under_way = []  # the host addresses of the copies that have not run
        self._thread = threading.local()

    def __enter__(self):
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        functions = {
            "Stream": self.Stream,
            "current_stream": self._current_stream,
            "set_stream": lambda stream: setattr(self._thread, "stream", stream),
            "device": lambda device: nullcontext(),
            "set_device": lambda device: None,
            "_get_device_index": lambda *_, **__: 0,
            "cudart": lambda: runtime,
            "is_initialized": lambda: True,
            "get_rng_state_all": list,
        }
        self.enter_context(patch.multiple(torch.cuda, **functions))
        self.enter_context(patch.object(torch, "Stream", self.Stream))
        self.enter_context(patch.object(torch.accelerator, "current_stream", self._current_stream))
        self.enter_context(patch.object(torch.Tensor, "is_pinned", lambda t: self._is_pinned(t)))
        self.enter_context(patch.object(Cuda, "running", self))
        tensors._side_stream.cache_clear()
        self.callback(tensors._side_stream.cache_clear)
        return self

    def pinned_like(self, tensor):
        made = torch.zeros(tensor.shape, dtype=tensor.dtype)
        self.pinned[made.data_ptr()] = made.nbytes
        return made

    def copy(self, target, source, non_blocking=False):
        self.before_a_copy()
        stream, to, of = self._current_stream(), plain(target), plain(source)
        host = source if target.is_cuda else target
        if host.is_cuda or (non_blocking and self._is_pinned(host)):
            self._under_way.append(address := host.data_ptr())
            stream.put(lambda: (to.copy_(of), self._under_way.remove(address)))
            return target
        stream.synchronize()
        if target.is_cuda and not (to.is_contiguous() and to.dtype == of.dtype):
            arrived = of.clone()  # in a temporary, from which a kernel is yet to take it
            stream.put(lambda: to.copy_(arrived))
        else:
            to.copy_(of)
        return target

    def _current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - at < size for at, size in list(self.pinned.items()))

    def _pin(self, address, size, flags):
        if self.refuses_to_pin:
            return 2  # cudaErrorMemoryAllocation
        self.pinned[address] = size
        return 0

    def _unpin(self, address):
        size = self.pinned.pop(address)
        assert not any(0 <= each - address < size for each in self._under_way), "a copy is due"
        return 0
