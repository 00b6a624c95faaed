"""Lists how FSDP1 has cut each parameter, and where a checkpoint has what belongs to it.

FSDP1 treats a parameter as a row of elements, of which each rank holds a run. The row is the same
at any number of ranks, so with every rank's list `recutting` can cut it anew.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import convert

from raykeep.errors import Refused
from raykeep.state import fsdp
from raykeep.state.attributes import is_stageable
from raykeep.state.live_objects import LiveObjects
from raykeep.util.imported import imported

LAYOUT_KEY = "cuts"
# The forms of a `Held`: an element for each of the parameter's, one value for all, or neither.
ELEMENTS, SCALAR, OTHER = "elements", "scalar", "other"


class Cut(NamedTuple):
    """A rank's part of a parameter. Any elements after the first `count` are padding."""

    weights: tuple[
        str, list[tuple[str, int]]
    ]  # the handle's key, and each name and size in the row
    total: int  # elements in the row
    start: int
    count: int  # type: ignore[assignment]
    shape: tuple[int, ...]  # of this rank's tensor


class Held(NamedTuple):
    """A parameter's own values, its gradient, or one entry of an optimizer's state for it."""

    form: str
    block: str | None = None  # None for a number, an empty tensor, and what is in no block
    dtype: str = ""
    offset: int = 0  # in the block, in elements
    value: bool | int | float | str | None = None


class Listed(NamedTuple):
    cut: Cut
    data: Held
    grad: Held | None
    groups: dict[str, int]  # its parameter group, by the key of each optimizer that has it
    states: dict[str, dict[str, Held]]  # by that key too

    def all_held(self) -> Iterator[Held]:
        yield self.data
        yield from [self.grad] if self.grad else []
        yield from (each for state in self.states.values() for each in state.values())


class Parameter(NamedTuple):
    tensor: Any
    cut: Cut
    handle: Any


def parameters(live_objects: LiveObjects) -> dict[str, Parameter]:
    """Return the kept parameters that FSDP1 has cut, by their keys."""
    alive = list(live_objects.alive())
    handles = ((each.key, value) for each, value in alive if fsdp.is_handle(type(value)))
    found = {id(each.tensor): each for handle in handles for each in _of_handle(*handle)}
    return {each.key: found[id(value)] for each, value in alive if id(value) in found}


def _of_handle(key: str, handle: Any) -> Iterator[Parameter]:
    """With `use_orig_params` each weight is a row, and the flat parameter is only their memory."""
    flat = handle.flat_param
    weights = list(zip(flat._fqns, flat._numels, strict=True))
    if flat._params is None:
        total, size = sum(flat._numels), flat._sharded_size.numel()
        start = min(size * handle.rank * handle.uses_sharded_strategy, total)
        cut = Cut((key, weights), total, start, min(size, total - start), (size,))
        yield Parameter(flat, cut, handle)
        return
    yield Parameter(flat, Cut((key, weights), 0, 0, 0, tuple(flat.shape)), handle)
    for tensor, weight, place in zip(flat._params, weights, flat._shard_param_infos, strict=True):
        start, count = (
            (place.intra_param_start_idx, place.numel_in_shard) if place.in_shard else (0, 0)
        )
        cut = Cut((key, [weight]), weight[1], start, count, tuple(tensor.shape))
        yield Parameter(tensor, cut, handle)


def list_cuts(
    live_objects: LiveObjects, place_of: Callable[[Any], tuple[Any, ...] | None]
) -> dict[str, Listed]:
    """Return the list for a checkpoint's layout. `place_of` finds a tensor in its blocks."""
    if not (found := parameters(live_objects)):
        return {}
    optimizer_class = imported("torch").optim.Optimizer
    optimizers = {e.key: v for e, v in live_objects.alive() if isinstance(v, optimizer_class)}
    numbers = {
        key: {id(p): n for n, group in enumerate(each.param_groups) for p in group["params"]}
        for key, each in optimizers.items()
    }

    def held(value: Any, like: Any) -> Held:
        if value is None or type(value) in (bool, int, float, str):
            return Held(SCALAR, value=value)
        if not is_stageable(value) or (place := place_of(value)) is None:
            return Held(OTHER)
        form = ELEMENTS if _lies_as(value, like) else OTHER if value.dim() else SCALAR
        return Held(form, *place[:3]) if value.numel() else Held(form)

    listed = {}
    for key, (tensor, cut, _) in found.items():
        groups = {name: own[id(tensor)] for name, own in numbers.items() if id(tensor) in own}
        states = {
            name: {str(entry): held(value, tensor) for entry, value in state.items()}
            for name, optimizer in optimizers.items()
            if (state := optimizer.state.get(tensor))
        }
        grad = None if tensor.grad is None else held(tensor.grad, tensor)
        listed[key] = Listed(cut, held(tensor, tensor), grad, groups, states)
    return listed


def _lies_as(tensor: Any, like: Any) -> bool:
    """Say whether its memory has the same elements in the same order."""
    in_order = tensor.stride() == like.stride() or (tensor.is_contiguous() and like.is_contiguous())
    return bool(tensor.shape == like.shape and in_order)


def listed_in(layout: Mapping[str, Any]) -> dict[str, Listed]:
    return convert(layout.get(LAYOUT_KEY, {}), dict[str, Listed])


def require_the_same(live_objects: LiveObjects, layout: Mapping[str, Any]) -> None:
    """Refuse to load a rank's own shards if FSDP1 has now given it other ones."""
    then = listed_in(layout)
    for key, now in parameters(live_objects).items() if then else ():
        if key in then and then[key].cut[1:4] != now.cut[1:4]:
            raise Refused(
                f"FSDP1 now shards {key} in another way, which a resume takes only together with "
                "another number of ranks. Shard it as before"
            )


def blocks_in(listed: Mapping[str, Listed]) -> set[str]:
    return {held.block for each in listed.values() for held in each.all_held() if held.block}
