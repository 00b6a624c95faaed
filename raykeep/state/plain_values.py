"""Hashes an actor's plain attributes, to tell those that are still as they were built.

Those may describe the rank, as `self.rank` does, so a resume at another number of ranks leaves
them as it has just built them.
"""

from collections.abc import Mapping
from typing import Any

import numpy
import xxhash

from raykeep.calls.serialization import Packer
from raykeep.util.log import ignored


class _PlainPacker(Packer):
    def reduce_tensor(self, tensor: Any) -> Any:
        raise TypeError("not plain")

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, numpy.ndarray) or hasattr(type(value), "load_state_dict"):
            raise TypeError("not plain")
        return super().reducer_override(value)


def plain_hashes(attributes: Mapping[str, Any]) -> dict[str, str | None]:
    """Hash each attribute. None for one that holds an array or a model, or cannot be pickled."""
    return {name: _plain_hash(value) for name, value in attributes.items()}


def _plain_hash(value: Any) -> str | None:
    try:
        return xxhash.xxh3_64_hexdigest(_PlainPacker().pack(value).data)
    except Exception as error:
        ignored(error)
        return None
