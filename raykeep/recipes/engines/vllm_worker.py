"""Runs in each of vLLM's workers: loads new weights a few at a time, and ends with the actor."""

import pickle
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

import raykeep
from raykeep.log import ignoring
from raykeep.recipes.engines.deaths import on_death

_BATCH = 64 << 20  # values that are in host memory at once, unless one tensor has more


class Adapter(NamedTuple):
    scale: float
    transposed: bool


@dataclass(frozen=True)
class Update:
    base: str
    version: raykeep.Version | None  # None for the pretrained weights
    shapes: dict[str, tuple[int, ...]]
    adapter: Adapter | None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        if self.version is not None and self.adapter is None:
            return self._published()
        return self._merged(dict(self._published()))

    def _published(self) -> Iterator[tuple[str, Tensor]]:
        if self.version is None:
            return
        batch: dict[str, Tensor] = {}
        for n, (name, shape) in enumerate(self.shapes.items(), 1):
            batch[name] = torch.empty(shape, dtype=torch.float32, device="cpu")
            if n == len(self.shapes) or sum(each.numel() for each in batch.values()) >= _BATCH:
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


class Extension:
    """vLLM adds these methods to its worker."""

    get_model: Any
    reload_weights: Any

    def raykeep_load(self, update: str) -> None:
        self.reload_weights(weights_iterator=pickle.loads(bytes.fromhex(update)).weights())
        # Where vLLM packs a copy of an output layer that is tied to the embeddings, as on a CPU,
        # its reload leaves that copy as it was.
        layers = [each for each in self.get_model().modules() if hasattr(each, "num_embeddings")]
        for n, layer in enumerate(layers):
            if any(layer.weight.data_ptr() == other.weight.data_ptr() for other in layers[:n]):
                layer.quant_method.process_weights_after_loading(layer)

    def raykeep_follow(self, actor: int) -> list[int]:
        """Die when the actor does. Returns the pids of this process and those up to the actor."""
        line = [psutil.Process(), *psutil.Process().parents()]
        engine = line[: [each.pid for each in line].index(actor)]

        def end_with_the_actor(_: object) -> None:
            # An orphan would hold the GPU that the actor's next process needs.
            for each in reversed(engine):
                with ignoring(psutil.Error):
                    each.send_signal(signal.SIGKILL)

        on_death([psutil.Process(actor)]).add_done_callback(end_with_the_actor)
        return [each.pid for each in engine]
