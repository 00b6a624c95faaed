"""Gives the rest of `state` one view of FSDP's and DeepSpeed's objects.

Each library is looked for among the imported modules, so a process that lacks it pays nothing.
"""

from collections.abc import Iterable
from typing import Any

from raykeep.state import fsdp, held_gradients, zero
from raykeep.util.imported import imported


def without_internals(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Leave out the attributes that a library builds again in each process.

    What FSDP keeps to itself and is state all the same takes their place.
    """
    if imported("deepspeed"):
        attributes = zero.without_internals(owner, attributes)
    found = fsdp.without_internals(owner, attributes)
    return found if found is attributes else found | held_gradients.of(owner)


def holds_flat_shards(cls: Any) -> bool:
    """Say whether it is a ZeRO optimizer or FSDP1's handle, which are restored like optimizers."""
    return zero.is_optimizer(cls) or fsdp.is_handle(cls)


def release_gathered(values: Iterable[Any]) -> None:
    """Free the whole parameters that a forward pass has left in place of shards.

    This needs no message, but every rank must do it at the same point, or their next gathers would
    not match.
    """
    values = list(values)
    fsdp.reshard(values)
    zero.release_gathered(values)


def own_shard(tensor: Any) -> Any:
    """Return the shard behind a ZeRO-3 or FSDP1 parameter, whose own data may be a whole copy."""
    attributes = vars(tensor)
    return attributes.get("ds_tensor", attributes.get("_local_shard", tensor))
