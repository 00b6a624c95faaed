"""Checks that transformers would find each of a model's weights among those of an export.

It fills a missing weight with random numbers, and passes over an unknown one, with only a warning.
"""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from raykeep.checkpoint.errors import CheckpointError
from raykeep.util.log import ignoring
from raykeep.util.weight_names import stored_pieces

Shapes = Mapping[str, tuple[int, ...]]


def built_without_weights(build: Callable[[Any], Any], config: Any) -> Any:
    """Return a model on the meta device, or None if its config alone cannot build it."""
    with ignoring(Exception), torch.random.fork_rng(devices=[]), torch.device("meta"):
        return build(copy.deepcopy(config))
    return None


def skeleton_of_config(config: Any, shapes: Shapes | None = None) -> Any:
    """Build the class that a config names, or its causal language model if only that has `shapes`.

    The second may be the text part of a model that also sees images.
    """
    transformers = sys.modules["transformers"]
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    first = None
    for build in (*filter(None, named), _builder(transformers.AutoModelForCausalLM)):
        if (model := built_without_weights(build, config)) is not None:
            if shapes is None or _misfit(model, shapes) is None:
                return model
            first = model if first is None else first
    return first


def skeleton_of_model(model: Any) -> Any:
    """Build what a loader would make of a live model's export."""
    transformers = sys.modules["transformers"]
    if not isinstance(model, transformers.PreTrainedModel):
        return skeleton_of_config(model.config)
    for cls in type(model).__mro__:
        is_known = cls.__module__.startswith("transformers.models.") or is_remote_code(cls)
        if is_known and hasattr(cls, "config_class") and "PreTrained" not in cls.__name__:
            return built_without_weights(cls, model.config)
    # The user's own head, such as a critic's, on a backbone that any loader expects.
    return built_without_weights(_builder(transformers.AutoModel), model.config)


def _builder(auto_class: Any) -> Callable[[Any], Any]:
    return lambda config: auto_class.from_config(config, trust_remote_code=False)


def is_remote_code(cls: type) -> bool:
    """Say whether transformers has imported it from a model's folder, or is to save it there."""
    return cls.__module__.startswith("transformers_modules.") or bool(vars(cls).get("_auto_class"))


def require_fit(skeleton: Any, shapes: Shapes) -> None:
    """Raise unless weights of these names and shapes are that model, with at most another head."""
    if skeleton is None or getattr(skeleton.config, "quantization_config", None):
        return
    if problem := _misfit(skeleton, shapes):
        raise CheckpointError(
            f"the weights would not load as a {type(skeleton).__name__}: {problem}"
        )


def _misfit(skeleton: Any, shapes: Shapes) -> str | None:
    state, prefix = skeleton.state_dict(keep_vars=True), f"{skeleton.base_model_prefix}."
    wanted = {name: each for name, each in state.items() if torch.is_tensor(each)}
    # A loader adds or removes the backbone's prefix.
    if not any(name.startswith(prefix) for name in wanted):
        shapes = {name.removeprefix(prefix): shape for name, shape in shapes.items()}
    elif not any(name.startswith(prefix) for name in shapes):
        shapes = {prefix + name: shape for name, shape in shapes.items()}
    found = {id(each) for name, each in wanted.items() if name in shapes}
    tied = {n: e for n, e in wanted.items() if n in shapes or id(e) not in found}
    expected = {name: tuple(each.shape) for name, each in tied.items()}
    buffers = {name for name, _ in skeleton.named_buffers()} - expected.keys()
    shapes = {name: shape for name, shape in shapes.items() if name not in buffers}
    if (problem := _difference(expected, shapes)) is None:
        return None
    pieces = stored_pieces(skeleton, expected) or {}  # they may have the names of its files
    as_stored = {name: each.shape for name, each in pieces.items()}
    return None if as_stored and _difference(as_stored, shapes) is None else problem


def _difference(expected: Shapes, shapes: Shapes) -> str | None:
    unknown = [name for name in shapes if name not in expected]
    if missing := [name for name in expected if name not in shapes]:
        instead = f", and they have {unknown[0]}" if unknown else ""
        return f"{len(missing)} are missing, such as {missing[0]}{instead}"
    if other := next((name for name in expected if expected[name] != shapes[name]), None):
        return f"{other} has the shape {shapes[other]}, and the config gives it {expected[other]}"
    parts = {name.partition(".")[0] for name in expected}
    inside = next((name for name in unknown if name.partition(".")[0] in parts), None)
    return inside and f"it has no place for {inside}"
