"""Gives a published version as the tensors of the model's files, which vLLM's loaders take."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.models import lora
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.util import weight_names
from raykeep.util.weight_names import Piece

_BATCH = 64 << 20  # values that are in host memory at once, unless one tensor has more

# A stored tensor's name and shape, the flat positions in it that have changed, and their values.
Change = tuple[str, tuple[int, ...], Tensor, Tensor]


class Adapter(NamedTuple):
    scale: float
    transposed: bool


@dataclass(frozen=True)
class Update:
    base: str  # the model's folder
    kinds: dict[str, tuple[tuple[int, ...], torch.dtype]]  # of what is published, by name
    pieces: dict[str, dict[str, Piece]]  # the stored tensors that each of those is made of
    adapter: Adapter | None
    version: raykeep.Version | None = None  # None for the pretrained weights
    since: str | None = None  # the checksum of the version that the engine holds

    @classmethod
    def for_model(cls, config: RecipeConfig, pretrained: Pretrained) -> "Update":
        """Learn what the policy's versions hold, from a model without weights."""
        model, adapter = pretrained.skeleton(getattr(torch, config.engine_dtype)), None
        if config.lora.rank:
            settings = lora.add(model, config.lora).peft_config["default"]
            adapter = Adapter(settings.lora_alpha / settings.r, settings.fan_in_fan_out)
            weights = lora.weights(model)
        else:  # of tied weights, only the first name
            firsts = {id(each): name for name, each in reversed(_state(model).items())}
            weights = {n: each for n, each in _state(model).items() if firsts[id(each)] == n}
        kinds = {name: (tuple(each.shape), each.dtype) for name, each in weights.items()}
        shapes = {name: shape for name, (shape, _) in kinds.items()}
        stored = None if adapter else weight_names.stored_pieces(model, shapes)
        pieces: dict[str, dict[str, Piece]] = defaultdict(dict)
        for name, piece in (stored or weight_names.as_they_are(shapes)).items():
            pieces[piece.weight][name] = piece
        return cls(str(pretrained.on_this_node()), kinds, dict(pieces), adapter)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        if self.version is None or self.adapter is not None:
            yield from self._merged(dict(self._published()))
            return
        for weight, values in self._published():
            for name, (_, start, shape) in self.pieces[weight].items():
                yield name, values.view(-1)[start : start + math.prod(shape)].view(shape)

    def changes(self) -> Iterator[Change] | None:
        """Return what differs from the engine's weights. None if they must all be loaded."""
        if self.version is None or self.since is None or self.adapter is not None:
            return None
        changes = self.version.changes(self.since)
        return None if changes is None else self._by_piece(changes)

    def _by_piece(self, changes: Iterator[tuple[str, Tensor, Tensor]]) -> Iterator[Change]:
        for weight, positions, values in changes:
            for name, (_, start, shape) in self.pieces[weight].items():
                within = (positions >= start) & (positions < start + math.prod(shape))
                if within.any():
                    yield name, shape, positions[within] - start, values[within]

    def _published(self) -> Iterator[tuple[str, Tensor]]:
        if self.version is None:
            return
        batch: dict[str, Tensor] = {}
        for n, (name, (shape, dtype)) in enumerate(self.kinds.items(), 1):
            batch[name] = torch.empty(shape, dtype=dtype, device="cpu")
            if n == len(self.kinds) or sum(each.numel() for each in batch.values()) >= _BATCH:
                yield from self.version.load(batch).items()
                batch = {}

    def _merged(self, lora: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        from safetensors import safe_open

        layers = {name.removesuffix(".lora_A.weight") for name in lora if ".lora_A." in name}
        # Some checkpoints leave out the first part of the name.
        stored = {f"{k}.weight": each for each in layers for k in (each, each.partition(".")[2])}
        for path in sorted(Path(self.base).glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    weight = file.get_tensor(name)
                    if (layer := stored.get(name)) and self.adapter:
                        layers.discard(layer)
                        change = lora[f"{layer}.lora_B.weight"] @ lora[f"{layer}.lora_A.weight"]
                        change = change.T if self.adapter.transposed else change
                        weight = weight + self.adapter.scale * change
                    yield name, weight
        if layers:
            raise ValueError(f"the model's files have no weight for the adapter's {min(layers)}")


def _state(model: torch.nn.Module) -> dict[str, Tensor]:
    return model.state_dict(keep_vars=True)
