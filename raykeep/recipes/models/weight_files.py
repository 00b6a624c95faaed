"""Reads from a model's files only the elements that this rank holds, through one small buffer."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raykeep import RaykeepError
from raykeep.recipes.models import model_files, sharding
from raykeep.util import weight_names

_BUFFER = 1 << 20  # the least that a budget can be
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: torch.dtype | None  # None for a quantised one
    shape: tuple[int, ...]


# For each weight, the stored tensors that make it up, each with its first element in the weight.
Plan = dict[str, list[tuple[int, Stored]]]


def plan(model: Any, folder: Path) -> Plan | None:
    """Find each weight in the files. None if only transformers' own loading can do that."""
    stored = dict(each for path in model_files.weight_files(folder) for each in _contents(path))
    state = model.state_dict(keep_vars=True)
    shapes = {name: tuple(each.shape) for name, each in state.items()}
    found: Plan = {}
    # The files may have the model's own names or the converted ones, with or without the prefix.
    for naming in (weight_names.as_they_are, partial(weight_names.stored_pieces, model)):
        parts: Plan = {}
        for name, piece in (naming(shapes) or {}).items():
            each = stored.get(name) or stored.get(name.removeprefix(f"{model.base_model_prefix}."))
            if each is not None and each.dtype is not None and each.shape == piece.shape:
                parts.setdefault(piece.weight, []).append((piece.start, each))
        for name, its in parts.items():
            if sum(math.prod(each.shape) for _, each in its) == math.prod(shapes[name]):
                found.setdefault(name, its)
        # Of tied weights the files must have just one. With two, transformers may untie them.
        if sorted(id(state[name]) for name in found) == sorted({*map(id, state.values())}):
            return found
    return None


def _contents(path: Path) -> Iterator[tuple[str, Stored]]:
    try:
        header, start = model_files.header_of(path)
        for name, each in header.items():
            offset, shape = start + each["data_offsets"][0], tuple(each["shape"])
            yield name, Stored(path, offset, _DTYPES.get(each["dtype"]), shape)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RaykeepError(f"model: {path} cannot be loaded as safetensors: {error}") from error


@torch.no_grad()
def read(weights: dict[str, Any], where: Plan) -> None:
    """Fill each of these weights, or this rank's shard of it."""
    buffer = torch.empty(_BUFFER, dtype=torch.uint8, device="cpu")
    for name, parts in where.items():
        first, own = sharding.own_elements(weights[name])
        for start, stored in parts:
            low = max(first, start)
            high = min(first + len(own), start + math.prod(stored.shape))
            if low < high:
                _read_run(stored, low - start, own[low - first : high - first], buffer)


def _read_run(stored: Stored, start: int, into: Tensor, buffer: Tensor) -> None:
    assert stored.dtype is not None
    values = buffer.view(stored.dtype)
    with stored.path.open("rb") as file:
        file.seek(stored.offset + start * values.element_size())
        for part in into.split(len(values)):
            size = len(part) * values.element_size()
            if file.readinto(buffer.numpy().data[:size]) != size:
                raise RaykeepError(f"model: {stored.path} cannot be loaded: the file ends early")
            part.copy_(values[: len(part)])
