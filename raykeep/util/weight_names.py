"""Maps a transformers model's weights to the tensors that `save_pretrained` would write.

They differ where transformers converts a model as it loads it: it renames Mixtral's routers, and
stacks each layer's experts into one weight. Its own conversion is run here on tensors without
storage, to see which run of which weight each stored tensor is.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from raykeep.util.imported import imported


class Piece(NamedTuple):
    """A stored tensor, as the elements of a weight from `start` on, in row-major order."""

    weight: str
    start: int
    shape: tuple[int, ...]


def stored_pieces(model: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, Piece] | None:
    """Return each stored tensor by its name, for weights of these names and shapes.

    None for the few models whose files have a weight transposed, or several joined.
    """
    weights = {name: torch.empty(tuple(shape), device="meta") for name, shape in shapes.items()}
    stored = weights
    conversion = imported("transformers.core_model_loading")  # which transformers 4 lacks
    if conversion is not None and hasattr(model, "base_model_prefix"):
        with _WithoutCopies():
            stored = conversion.revert_weight_conversion(model, dict(weights))
    names, pieces = {id(each): name for name, each in weights.items()}, {}
    for name, tensor in stored.items():
        weight = names.get(id(tensor if tensor._base is None else tensor._base))
        if weight is None or not tensor.is_contiguous():
            return None
        pieces[name] = Piece(weight, int(tensor.storage_offset()), tuple(tensor.shape))
    return pieces


def as_they_are(shapes: Mapping[str, Sequence[int]]) -> dict[str, Piece]:
    return {name: Piece(name, 0, tuple(shape)) for name, shape in shapes.items()}


class _WithoutCopies(TorchFunctionMode):
    """Has `contiguous` return the view that it is given, which still says where it lies."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})
