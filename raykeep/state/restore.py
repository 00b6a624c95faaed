"""Puts a captured state back into an actor, or goes through that as a trial."""

from collections.abc import Callable
from typing import Any

from raykeep.calls.serialization import Packed, unpack
from raykeep.check.plan import GONE, Plan
from raykeep.state import adapters, fsdp, graphs, held_gradients, zero
from raykeep.state.attributes import kept_attributes
from raykeep.state.blocks import Blocks
from raykeep.state.hooks import HookChanges
from raykeep.state.left_out import LeftOut, Loading
from raykeep.state.live_objects import ACTOR
from raykeep.state.rebuilding import Restoring, current
from raykeep.state.scopes import ABSENT
from raykeep.state.surroundings import signer_for
from raykeep.state.transient import omitted, places, transient_names


def trial(actor: Any, blocks: Blocks, unpickle: Callable[[], Any], *, is_whole: bool) -> Plan:
    """Go through a restore with no change to the live objects, and return what it would write."""
    with current(Restoring(actor, blocks, plan := Plan())) as job:
        stored = unpickle()
    if is_whole:
        _set_the_actor(job, *stored)
    for value, _, left_out in job.own_states:
        if left_out is not None:
            job.set(value, left_out.changed, left_out.removed)
            plan.trusted[id(value)] = set(left_out.unsaved)
    return plan


def restore(actor: Any, loaded: Blocks, skeleton: Packed) -> None:
    live_objects = loaded.live_objects
    transients = {path: place.get() for path, place in places(actor)}
    with current(Restoring(actor, loaded)) as job:
        stored = unpack(skeleton)
    if job.moved_shards:
        for module in fsdp.fsdp_modules(value for _, value in live_objects.alive()):
            module._apply(lambda tensor: tensor, recurse=False)  # FSDP looks at them anew
    fsdp.adopt_loaded_shards(value for _, value in live_objects.alive())
    held_gradients.remind_ddp(value for _, value in live_objects.alive())
    for optimizer, note in loaded.zero_notes:
        zero.after_load(optimizer, note)
    for action in job.afterwards:
        action()
    _set_the_actor(job, *stored)
    _load_own_states(job)
    if loaded.recut is not None:
        loaded.recut.finish()
    for tensor in (each for each in job.without_graphs if not each.requires_grad):
        graphs.refuse_backward(tensor)
    for path, place in places(actor):
        if path in transients:
            place.set(transients[path])


def _set_the_actor(
    job: Restoring,
    own: bool,
    state: Any,
    built_then: list[str],
    unchanged: list[str],
    more: dict[str, Any],
    own_hooks: HookChanges | None,
    variables: dict[str, Any],
    left_out: LeftOut | None,
    generators: dict[str, Any],
) -> None:
    actor, live_objects, job.generators = job.actor, job.loaded.live_objects, generators
    if variables and (surroundings := live_objects.surroundings):
        if job.plan is None:
            surroundings.restore(variables)
        for key, value in variables.items() if job.plan else ():
            assert job.plan is not None
            holder, name = surroundings.scopes.place(key)
            job.plan.write(holder, {name: GONE if value is ABSENT else value})
    if own:
        job.set(actor, more)
        job.own_states.append((actor, state, left_out))
        return
    # What only the present code builds is not one that the actor deleted.
    new = live_objects.attributes - {*built_then}
    gone = (kept_attributes(actor).keys() | {*built_then}) - state.keys() - new
    as_built = live_objects.attributes.intersection(unchanged) if job.loaded.resized else set()
    left = as_built | transient_names(actor)
    job.set(actor, {name: value for name, value in state.items() if name not in left}, gone - left)
    if own_hooks is not None and (built := live_objects.entry(ACTOR)):
        job.set_hooks(actor, built.hooks, own_hooks)


def _load_own_states(job: Restoring) -> None:
    """Call each `load_state_dict`, and then set what it has left out."""
    live_objects, sign = job.loaded.live_objects, signer_for(job.actor)
    transient = omitted(job.actor) | {id(job.actor): transient_names(job.actor)}
    loads = {}
    for value, state, left_out in job.own_states:
        key = job.live[id(value)].key if id(value) in job.live else ACTOR
        if left_out is not None and key in live_objects.as_built:
            live_objects.as_built[key].loaded(left_out)
        loads[key] = Loading(value, state, left_out, sign, transient.get(id(value), ()))
    for each in loads.values():
        if each.is_exact:
            each.load()
    # Those may have drawn from a generator. Any other load is the judge of its own.
    for key, state in () if job.loaded.resized else job.generators.items():
        if adapter := adapters.for_generator(built := live_objects.find(key)):
            assert adapter.load_into is not None
            adapter.load_into(built, state)
    for key in sorted(loads, key=lambda key: len(key) * loads[key].is_inner):  # outermost first
        if not loads[key].is_exact:
            loads[key].load()
    for each in loads.values():
        each.finish()
