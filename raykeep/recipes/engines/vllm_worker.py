"""Runs in each of vLLM's workers: updates its weights in place, and ends with the actor."""

import logging
import pickle
import re
import signal
from collections.abc import Iterable, Iterator
from typing import Any
from unittest.mock import patch

import psutil
import torch

from raykeep.recipes.engines.deaths import on_death
from raykeep.recipes.engines.updates import Update
from raykeep.util.log import ignoring

logger = logging.getLogger(__name__)

_AT_ONCE = 1 << 22  # bytes


class Extension:
    """vLLM adds these methods to its worker."""

    get_model: Any
    reload_weights: Any
    device: Any
    model_config: Any
    # The kinds of weight whose patches have given what a full load gives. None once one has not.
    _raykeep_proven: frozenset[str] | None = frozenset()
    _raykeep_packs_experts = False

    def raykeep_check(self, pickled: str) -> None:
        """Prove that reloading a mixture of experts' own files leaves its weights as they are.

        Some of vLLM's kernels have the experts packed after the first load, and not after a reload.
        """
        model, update = self.get_model(), pickle.loads(bytes.fromhex(pickled))
        if self.model_config.quantization is not None or not _experts(model):
            return
        loaded = _checksums(model.parameters())
        for packs in (False, True):
            self._raykeep_packs_experts = packs
            self._raykeep_reload(update)
            if _checksums(model.parameters()) == loaded:
                return
        raise ValueError("vLLM garbles this model's experts when it reloads them")

    def raykeep_load(self, pickled: str) -> bool:
        """Bring the weights to an update's version. Returns whether a patch alone did that.

        vLLM repacks some weights for its kernels, which a patch would miss or garble. So the first
        patch to each kind of weight is followed by a full load, which must change nothing.
        """
        update: Update = pickle.loads(bytes.fromhex(pickled))
        proven = self._raykeep_proven
        kinds = None if proven is None else self._raykeep_patch(update)
        if proven is not None and kinds is not None and kinds <= proven:
            return True
        patched = None if kinds is None else _checksums(_tensors(self.get_model()))
        self._raykeep_reload(update)
        if proven is not None and kinds is not None:
            is_proven = patched == _checksums(_tensors(self.get_model()))
            self._raykeep_proven = proven | kinds if is_proven else None
        return False

    def _raykeep_patch(self, update: Update) -> set[str] | None:
        """Apply what has changed, and return the kinds of those weights. None if that failed."""
        if (changes := update.changes()) is None:
            return None
        kinds = set()
        try:
            from vllm.model_executor.model_loader import checkpoint_weight_patch as patches

            for name, shape, positions, values in changes:
                kinds.add(re.sub(r"\.\d+\.", ".", name))
                sparse = values.to(self.device), positions.to(self.device)
                one = patches.CheckpointWeightPatch(name, shape, values.dtype, *sparse)
                if not patches.load_checkpoint_weight_patches(self.get_model(), [one]):
                    return None
        except Exception as error:  # a packed weight, a NaN, no memory: a full load mends each
            logger.info("the weights are loaded whole, as a patch raised %r", error)
            return None
        return kinds

    def _raykeep_reload(self, update: Update) -> None:
        model, loaded = self.get_model(), []

        def load_weights(weights: Any, load: Any = model.load_weights) -> Any:
            loaded.append(load(weights))
            return loaded[-1]

        with patch.object(model, "load_weights", load_weights):
            self.reload_weights(weights_iterator=update.weights())
        # vLLM only logs this, and would go on sampling from old or undefined weights.
        if self.model_config.quantization is None and loaded[0] is not None:
            missed = sorted(dict(model.named_parameters()).keys() - loaded[0])
            if missed:
                raise ValueError(f"the update has no weight for vLLM's {', '.join(missed[:5])}")
        for layer in _experts(model) if self._raykeep_packs_experts else ():
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
        # Where vLLM packs a copy of an output layer that is tied to the embeddings, as on a CPU,
        # its reload leaves that copy as it was.
        layers = [each for each in model.modules() if hasattr(each, "num_embeddings")]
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


def _experts(model: Any) -> list[Any]:
    return [each for each in model.modules() if "w13_weight" in each._parameters]


def _checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Sum each tensor's bytes where it lies, with weights that make their order count."""
    sums = []
    for tensor in (each.detach() for each in tensors if each.numel() and not each.is_meta):
        data = tensor.reshape(-1).view(torch.uint8)
        order = torch.arange(1, min(len(data), _AT_ONCE) + 1, device=data.device)
        parts = (int((part * order[: len(part)]).sum()) for part in data.split(_AT_ONCE))
        sums.append(hash(tuple(parts)))
    return sums


def _tensors(model: Any) -> Iterator[torch.Tensor]:
    """Yield the weights, and the tensors that layers have derived from them."""
    for module in model.modules():
        own = (each for name, each in vars(module).items() if name != "kv_cache")
        for each in (*module.parameters(recurse=False), *module.buffers(recurse=False), *own):
            if torch.is_tensor(each):
                yield each
