"""Sees a rank's collective fail before the user's code can catch the error.

Code that skips a batch with `except RuntimeError` would go on without its peer, and what it then
returned, changed or sent would count as a result. So the error never gets to it. The few functions
at which torch's C++ hands such an error to Python are wrapped, and end the process there. That
depends on nobody's noticing the peer's exit, and adds no message to a call.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from raykeep.diagnose.errors import chain
from raykeep.util.log import ignoring

_OnError = Callable[[RuntimeError], None]
_GLOO_ERRORS = "gloo/transport", "Gloo connectFullMesh failed", "monitoredBarrier"
_WAIT_TIMED_OUT = "Operation timed out"  # of `work.wait(timeout)`, after which the work goes on
# The beginnings of the names of a process group's methods that talk to other ranks.
_COLLECTIVES = (
    *("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv"),
    *("barrier", "monitored_barrier", "_end_coalescing"),
)
_OF_A_STORE = "set", "get", "add", "wait", "check", "compare_set", "multi_get", "delete_key"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.given_up: dict[Any, BaseException] = {}  # each work whose last wait timed out


_this_thread = _Thread()


class LinkBroken(Exception):
    """A collective has failed. Only a new rendezvous mends that, even if every rank is alive."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"a collective failed: {error}")
        self.__cause__ = error


def is_broken_link(error: BaseException | None) -> bool:
    """Say whether the error, or one that led to it, means that the ranks can no longer talk."""
    return any(
        type(link).__name__ in ("DistBackendError", "DistNetworkError", "DistStoreError")
        or (type(link) is RuntimeError and any(text in str(link) for text in _GLOO_ERRORS))
        for link in chain(error)
    )


def require_none_given_up() -> None:
    """Raise at a call's end if it went on without a collective for which it had waited in vain."""
    for error in _this_thread.given_up.values():
        raise LinkBroken(error)


def watch_collectives(
    end_process: Callable[[LinkBroken], object], require_alive: Callable[[], object]
) -> None:
    """Have every failed collective in this process call `end_process`, on whichever thread.

    A store's error may be one that the user expects, so that only calls `require_alive`, which
    returns unless a peer has died.
    """
    import torch
    from torch._C import _distributed_c10d as c10d

    def after_a_collective(error: RuntimeError) -> None:
        if is_broken_link(error):
            end_process(LinkBroken(error))

    def after_a_store(_: RuntimeError) -> None:
        with ignoring(Exception):  # the launch is over
            require_alive()

    def watch(owner: Any, *names: str, on_error: _OnError = after_a_collective) -> None:
        for name in names:
            setattr(owner, name, _watched(getattr(owner, name), name, on_error))

    watch(c10d.Store, *_OF_A_STORE, on_error=after_a_store)
    _watch_timeouts_and_polls(c10d.Work)
    watch(c10d.Work, "wait")
    watch(vars(torch._C)["Future"], "wait", "value")
    for cls in (c10d.ProcessGroup, c10d.Backend):
        watch(cls, *(name for name in vars(cls) if name.startswith(_COLLECTIVES)))
    watch(torch.distributed.distributed_c10d, "_new_process_group_helper")
    # DistributedDataParallel waits in C++, mostly in the backward pass.
    watch(torch.autograd, "_engine_run_backward")
    watch(torch.distributed, "_broadcast_coalesced", "_verify_params_across_processes")
    watch(c10d.Reducer, "_rebuild_buckets")
    # And so do DTensor and compiled code.
    wait_tensor = torch.ops._c10d_functional.wait_tensor
    for operator in (wait_tensor.default, wait_tensor):
        watch(operator, "_op")


def _watched(function: Any, name: str, on_error: _OnError) -> Any:
    def watched(first: Any = ..., /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(**kwargs) if first is ... else function(first, *args, **kwargs)
        except RuntimeError as error:
            on_error(error)
            raise

    # pybind11 tells an override's call of its base method by the frame's name and first argument.
    watched.__code__ = watched.__code__.replace(co_name=name)
    return wraps(function)(watched)


def _watch_timeouts_and_polls(work_class: Any) -> None:
    """Cover the two ways in which code can pass a work that has not succeeded."""
    real_wait, really_completed = work_class.wait, work_class.is_completed

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        _this_thread.given_up.pop(work, None)
        try:
            return real_wait(work, *args, **kwargs)
        except RuntimeError as error:
            if _WAIT_TIMED_OUT in str(error):
                _this_thread.given_up[work] = error
            raise

    def is_completed(work: Any) -> bool:
        if not really_completed(work):
            return False
        _this_thread.given_up.pop(work, None)
        with ignoring(RuntimeError):  # a work that has failed is completed too
            work.get_future().value()
        return True

    work_class.wait, work_class.is_completed = wait, is_completed
