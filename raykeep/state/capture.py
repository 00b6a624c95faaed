"""Captures an actor's kept state as a small pickle, the skeleton, and blocks of memory.

No block is copied: the checkpoint streams each from where it lives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from queue import Queue
from typing import Any

from raykeep.calls.serialization import Packed
from raykeep.checkpoint.parts import Placed
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.stateful import is_stateful
from raykeep.errors import RaykeepError
from raykeep.state import adapters, cuts, hooks, zero
from raykeep.state.attributes import (
    ObjectKind,
    attributes_of,
    has_own_state,
    kept_attributes,
    kind_of,
    may_be_saved,
)
from raykeep.state.blocks import Block
from raykeep.state.live_objects import ACTOR, LiveObjects
from raykeep.state.model_listing import list_models
from raykeep.state.object_packer import ObjectIndex, ObjectPacker
from raykeep.state.surroundings import is_key
from raykeep.state.transient import MODULE_MEMBERS
from raykeep.util.log import ignored
from raykeep.util.ownership import is_of_the_process

_DEEPEST_CULPRIT = 12


class Unsaveable(RaykeepError):
    """An attribute cannot go into a checkpoint, or could not come back from one."""

    path = ""  # of that attribute, as `transient` would name it, if that is known


@dataclass(frozen=True)
class Capture:
    skeleton: Packed
    sources: dict[str, Source]
    blocks: dict[str, Block]
    memory: dict[str, Any]  # the tensor or array behind each block
    frozen: set[str]  # the blocks of parameters that take no gradient
    for_export: dict[str, Any]  # the models' weights by name, as JSON
    listed_cuts: dict[str, cuts.Listed]  # of FSDP1, for a resume at another number of ranks
    placed: dict[str, Placed]  # the blocks that are shards
    unchanged: list[str]  # the plain attributes that are as they were built
    own_states: list[tuple[str, Any, Any]]  # each object that saves itself: its key, it, its state
    zero_notes: dict[str, zero.Note]
    inner: set[str]  # the keys of those that lie in another, which may be the one to load them
    is_whole: bool  # and not one part of the state, packed to trace an error


def capture(
    actor: Any, live_objects: LiveObjects, prove: Callable[[Capture], None] | None = None
) -> Capture:
    """Describe the actor's state for a save. The result is valid until that state changes.

    An error of `prove` is traced to its attribute, as one of pickling is.
    """
    name, own = type(actor).__name__, has_own_state(actor)
    live_objects.release_gathered()
    zero_notes = zero.notes_on({each.key: value for each, value in live_objects.alive()})
    try:
        state = actor.state_dict() if own else kept_attributes(actor)
    except Exception as error:
        raise Unsaveable(f"{name}.state_dict() raised {error!r}") from error
    index = ObjectIndex(actor, live_objects, [] if own else live_objects.unchanged(state))
    built = live_objects.entry(ACTOR)
    more = ObjectPacker(index, {}).beyond_state_dict(built, actor) if own and built else {}
    own_hooks = hooks.changes(actor, built.hooks, index.live) if built and not own else {}

    left_out = index.left_out(ACTOR, actor) if own else None
    variables = {}
    if surroundings := live_objects.surroundings:
        surroundings.notice(actor, index.can_pack, is_thorough=True)
        variables = surroundings.kept()

    def pack(value: Any, *, is_whole: bool = False) -> Capture:
        skeleton = (packer := ObjectPacker(index, {})).pack(value)
        if hosts := packer.spans.hosts():
            skeleton = (packer := ObjectPacker(index, hosts)).pack(value)
        top = actor if kind_of(actor) is ObjectKind.MODULE and not own else state
        captured = Capture(
            skeleton,
            packer.sources,
            packer.blocks,
            packer.memory,
            packer.frozen,
            list_models(top, packer, index),
            cuts.list_cuts(live_objects, packer.place_of),
            packer.placed,
            index.unchanged,
            [(ACTOR, actor, state)] * own + packer.own_states,
            zero_notes,
            index.inner,
            is_whole,
        )
        if prove is not None:
            prove(captured)
        return captured

    try:
        names = sorted(live_objects.attributes)
        stored: Any = own, state, names, index.unchanged, more, own_hooks, variables, left_out
        return pack((*stored, _generators(live_objects)), is_whole=True)
    except Exception as error:
        if own and (path := _culprit(state, pack, index)) is not None:
            where = "".join(f"[{each!r}]" for each in path[:1])
            raise Unsaveable(f"{name}.state_dict(){where} cannot be saved: {error}") from error
        if path := _culprit(variables, pack, index):
            raise Unsaveable(
                f"{path[0]} has changed, and cannot be saved: {error}. If each process rebuilds "
                f"it, add {path[0]!r} to {name}.transient"
            ) from error
        changed = left_out.changed if left_out else {}
        path = _culprit(more | changed if own else state | own_hooks, pack, index) or []
        names = [str(each) for each in path if each not in MODULE_MEMBERS]
        dotted = ".".join(names)
        because = f", because of {name}.{dotted}" if len(names) > 1 else ""
        refusal = Unsaveable(
            f"{'.'.join([name, *names[:1]])} cannot be saved{because}: {error}. If __init__ or a "
            f"setup call rebuilds it, add {dotted or 'it'!r} to {name}.transient; otherwise give "
            "its type to raykeep.register_type, or define state_dict and load_state_dict"
        )
        refusal.path = dotted
        raise refusal from error


def _generators(live_objects: LiveObjects) -> dict[str, Any]:
    """Return the states of the actor's random generators, if a `load_state_dict` may move them."""
    found = live_objects.alive() if live_objects.as_built else ()
    return {
        each.key: adapter.save(value)
        for each, value in found
        if not is_key(each.key) and (adapter := adapters.for_generator(value))
    }


def notice_changes(actor: Any, live_objects: LiveObjects, *, is_thorough: bool) -> None:
    """Start to keep the globals and the like that calls have changed."""
    if live_objects.surroundings is not None:
        index = cache(lambda: ObjectIndex(actor, live_objects, []))
        live_objects.surroundings.notice(
            actor, lambda value: index().can_pack(value), is_thorough=is_thorough
        )


def may_come_back(actor: Any, live_objects: LiveObjects, owner: Any, name: str) -> bool:
    """Say whether an attribute of an object that saves itself may be kept. An engine is not."""
    if may_be_saved(type(owner), name):
        return True
    is_beside_it = is_stateful(owner) and any(owner is e for _, e in live_objects.alive())
    index = ObjectIndex(actor, live_objects, [])
    return (owner is actor or is_beside_it) and index.can_pack(attributes_of(owner).get(name))


def _is_one_piece(value: Any) -> bool:
    """Say whether it is of no use to name a part of it, such as one of a queue's locks."""
    return is_of_the_process(type(value)) or isinstance(value, Queue)


def _culprit(value: Any, pack: Callable[[Any], object], index: ObjectIndex) -> list[Any] | None:
    """Return the path to the innermost member that fails by itself. None if `value` does not."""

    def fails(member: Any) -> bool:
        try:
            pack(member)
        except Exception as error:
            ignored(error)
            return True
        return False

    if not fails(value):
        return None
    path: list[Any] = []
    seen = {id(index.actor), id(value)}
    while len(path) < _DEEPEST_CULPRIT and not _is_one_piece(value):
        index.passed.add(id(value))  # or a member that refers back to it would fail too
        members = ObjectPacker(index, {}).saved_members(value)
        found = next(
            ((n, each) for n, each in members if id(each) not in seen and fails(each)), None
        )
        if found is None:
            break
        path.append(found[0])
        seen.add(id(value := found[1]))
    return path
