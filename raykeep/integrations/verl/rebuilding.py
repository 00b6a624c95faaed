"""Spares a rank that is about to load a checkpoint the parts of verl's start that it can skip."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import raykeep

_IN_A_LAYER = re.compile(r"\.\d+\.")
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ENGINE_SIZES = "tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size"


@contextmanager
def sparing(workers: Collection[Any], kept: Callable[[], Collection[Any]]) -> Iterator[None]:
    """Surround a setup call. `kept` returns the engines whose models a checkpoint holds, so far."""
    with ExitStack() as stack:
        if raykeep.restoring():
            _fit_the_rollout(workers)
            if all(map(_is_verls, workers)):  # a project's own may copy the weights that it loads
                stack.enter_context(_blank_models(kept))
        yield


def _is_verls(value: object) -> bool:
    return type(value).__module__.startswith("verl.")


def _fit_the_rollout(workers: Collection[Any]) -> None:
    """Let ranks start at their old number, though the new launch's engines need more GPUs.

    They then only save their last step, and meet no engine. At any other recovery the sizes have
    already passed verl's check.
    """
    for worker in (each for each in workers if getattr(each, "_is_rollout", False)):
        rollout = worker.config.rollout
        if worker.world_size % math.prod(rollout[name] for name in _ENGINE_SIZES):
            rollout.update(dict.fromkeys([*_ENGINE_SIZES, "expert_parallel_size"], 1))


def _blank_models(kept: Callable[[], Collection[Any]]) -> Any:
    from verl.workers.engine.fsdp import FSDPEngine

    build = FSDPEngine._build_module

    def build_blank(engine: Any) -> Any:
        # A frozen base is read once either way, as a load passes over what is already right.
        is_trained_whole = engine in kept() and not (engine._is_lora or engine._qat_enabled)
        is_tied = getattr(engine.model_config.hf_config, "tie_word_embeddings", True)
        is_spared = is_trained_whole and _is_verls(engine)
        with zeros_for_weights(is_tied=is_tied) if is_spared else nullcontext():
            return build(engine)

    return patch.object(FSDPEngine, "_build_module", build_blank)


def zeros_for_weights(*, is_tied: bool) -> Any:
    """Have `from_pretrained` find zeros in its files, and build all else as it always does.

    It ties two weights only if they are equal, so of a tied model only the layers are left unread.
    """
    from transformers import modeling_utils

    opened = partial(
        _BlankFile, vars(modeling_utils)["safe_open"], _IN_A_LAYER.search if is_tied else bool
    )
    return patch.object(modeling_utils, "safe_open", opened)


class _Passing:
    """It passes whatever it does not define on to the real object."""

    _real: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _BlankFile(_Passing):
    def __init__(
        self, safe_open: Any, is_spared: Callable[[str], object], /, *args: Any, **kwargs: Any
    ) -> None:
        self._real = safe_open(*args, **kwargs)
        self._is_spared = is_spared

    def __enter__(self) -> "_BlankFile":
        self._real.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._real.__exit__(*error)

    def get_slice(self, name: str) -> Any:
        real = self._real.get_slice(name)
        is_a_weight = real.get_dtype() in _FLOATS and self._is_spared(name)
        return _BlankSlice(real) if is_a_weight else real

    def get_tensor(self, name: str) -> Any:
        found = self.get_slice(name)
        return found[...] if isinstance(found, _BlankSlice) else self._real.get_tensor(name)


class _BlankSlice(_Passing):
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, index: Any) -> Any:
        import torch

        dtype = getattr(torch, _FLOATS[self._real.get_dtype()])
        return torch.zeros(self._real.get_shape(), dtype=dtype, device="cpu")[index]
