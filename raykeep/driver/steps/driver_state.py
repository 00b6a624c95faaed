"""Lays out the driver's own part of a mark."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raykeep.calls.serialization import Packed
from raykeep.state.rng import RngStates
from raykeep.upgrades.driver_state import fields
from raykeep.util import pickling, secret_references


class DriverState(NamedTuple):
    """It is stored as a plain tuple."""

    kept: dict[str, Packed]  # the state of each object of `run.keep`
    generators: RngStates
    server_calls: Mapping[str, bytes]
    dropped_refs: Sequence[tuple[str, int]]  # see `carried_refs`
    variables: tuple[Any, ...] | None  # see `variables.stored`
    built: Mapping[str, tuple[Any, ...]]  # see `new_values.as_built`

    def encode(self) -> bytes:
        return secret_references.referring(pickling.dumps(tuple(self)))


def decode(data: bytes) -> DriverState:
    return DriverState(*fields(pickling.loads(secret_references.resolved(data))))
