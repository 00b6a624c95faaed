"""Proves that a captured state would load, so that it fails now and not at the first death.

The skeleton is unpickled over the live memory, which is only read. An object that saves itself
has its state loaded into a shadow of it.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from raykeep import pickling
from raykeep.calls.serialization import require_no_plain_handle, with_outside
from raykeep.imported import imported
from raykeep.log import ignoring
from raykeep.state import adapters, restore, rng
from raykeep.state.blocks import Blocks
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.live_objects import LiveObjects
from raykeep.state.open_guard import before_writes
from raykeep.state.shadow import error_in_shadow

# Trial copies that must never be collected, as their `__del__` might close what the original uses.
_immortal: list[object] = []


def prove(actor: Any, live_objects: LiveObjects, budget: int, *, is_rank: bool) -> Capture:
    """Capture the state, and raise `Unsaveable` if a recovery or a resume could not load it."""
    generators = rng.capture()
    try:
        captured = capture(actor, live_objects, partial(_unpickle, actor, live_objects))
        for key, value, state in captured.own_states:
            adapter = adapters.registered_for(value)
            load = adapter.load_into if adapter and adapter.load_into else _load_state_dict
            with _until_it_writes_a_file():
                if error := error_in_shadow(load, value, state, budget, is_rank=is_rank):
                    raise Unsaveable(_cannot_load(type(actor).__name__, key, error)) from error
    finally:
        rng.restore(rng.changes(generators, rng.capture()))
    return captured


class _WouldWrite(BaseException):
    """Not an `Exception`, so that the code under trial does not catch it."""


@contextmanager
def _until_it_writes_a_file() -> Iterator[None]:
    """End a trial undecided there. It would empty a live file, or fill it from a stand-in."""

    def stop(*_: object, **__: object) -> None:
        raise _WouldWrite

    torch = imported("torch")
    with (
        ignoring(_WouldWrite),
        before_writes(stop),
        patch.object(torch, "from_file", stop) if hasattr(torch, "from_file") else nullcontext(),
    ):
        yield


def _load_state_dict(value: Any, state: Any) -> None:
    value.load_state_dict(state)


def _cannot_load(actor: str, key: str, error: Exception) -> str:
    if not key:
        return f"{actor}.load_state_dict raises {error!r} on what its state_dict returns; mend that"
    return (
        f"{actor}.{key} could not be restored: it raises {error!r} when it is given the state that "
        f"it saved. Give its type to raykeep.register_type, or add {key!r} to {actor}.transient if "
        "__init__ or a setup call rebuilds it"
    )


def _unpickle(actor: Any, live_objects: LiveObjects, captured: Capture) -> None:
    skeleton = captured.skeleton
    require_no_plain_handle(skeleton)
    shards = {key: captured.memory[key] for key in captured.placed}
    blocks = Blocks(live_objects, captured.blocks, captured.memory, shards)
    unpickler = pickling.Unpickler(io.BytesIO(skeleton.data))
    try:
        with (
            restore.trial(actor, blocks),
            with_outside(skeleton.outside),
            _until_it_writes_a_file(),
        ):
            unpickler.load()
    except Exception as error:
        raise TypeError(f"loading it again raises {error!r}") from error
    finally:
        alive = {id(value) for _, value in live_objects.alive()}
        copies = (each for each in unpickler.memo.copy().values() if id(each) not in alive)
        _immortal.extend(each for each in copies if hasattr(type(each), "__del__"))
