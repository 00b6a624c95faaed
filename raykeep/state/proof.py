"""Proves that a captured state would load, so that it fails now and not at the first death.

The skeleton is unpickled over the live memory, which is only read. An object that saves itself
has its state loaded into a copy of it.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

from raykeep.calls.serialization import require_no_plain_handle, with_outside
from raykeep.check.load_trial import try_load
from raykeep.check.look import address_of
from raykeep.check.plan import Plan
from raykeep.checkpoint.sharded import is_dtensor, local_of
from raykeep.state import adapters, restore, rng
from raykeep.state.blocks import Blocks
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.live_objects import LiveObjects
from raykeep.state.open_guard import before_writes
from raykeep.util import pickling
from raykeep.util.imported import imported
from raykeep.util.log import ignoring

# Trial copies that must never be collected, as their `__del__` might close what the original uses.
_immortal: list[object] = []


def prove(
    actor: Any, live_objects: LiveObjects, budget: int, *, is_rank: bool
) -> tuple[Capture, Plan | None]:
    """Capture the state, and raise `Unsaveable` if a recovery or a resume could not load it.

    The plan says what a restore would write. There is none if its trial ended undecided.
    """
    generators, plans = rng.capture(), list[Plan]()
    try:
        captured = capture(actor, live_objects, partial(_unpickle, actor, live_objects, plans))
        trusted = plans[0].trusted if plans else {}
        for key, value, state in captured.own_states:
            adapter, watched = adapters.registered_for(value), trusted.get(id(value), set())
            load = adapter.load_into if adapter and adapter.load_into else _load_state_dict
            with _until_it_writes_a_file():
                error, untouched = try_load(
                    load, value, state, watched=watched, budget=budget, is_rank=is_rank
                )
                if error is not None and key not in captured.inner:
                    raise Unsaveable(_cannot_load(type(actor).__name__, key, error)) from error
                watched.difference_update(untouched)
    finally:
        rng.restore(rng.changes(generators, rng.capture()))
    for plan in plans:
        homes = (key for key, each in captured.blocks.items() if each.home or each.file)
        memory = (captured.memory[key] for key in homes)
        local = (local_of(each) if is_dtensor(each) else each for each in memory)
        plan.reads_into((address_of(each), each.nbytes) for each in local)
    return captured, plans[0] if plans else None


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


def _unpickle(actor: Any, live_objects: LiveObjects, plans: list[Plan], captured: Capture) -> None:
    skeleton = captured.skeleton
    require_no_plain_handle(skeleton)
    shards = {key: captured.memory[key] for key in captured.placed}
    blocks = Blocks(live_objects, captured.blocks, captured.memory, shards)
    unpickler = pickling.Unpickler(io.BytesIO(skeleton.data))
    try:
        with with_outside(skeleton.outside), _until_it_writes_a_file():
            plans.append(restore.trial(actor, blocks, unpickler.load, is_whole=captured.is_whole))
    except Exception as error:
        raise TypeError(f"loading it again raises {error!r}") from error
    finally:
        alive = {id(value) for _, value in live_objects.alive()}
        copies = (each for each in unpickler.memo.copy().values() if id(each) not in alive)
        _immortal.extend(each for each in copies if hasattr(type(each), "__del__"))
