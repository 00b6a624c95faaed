"""Makes a kept actor of CURE's policy, which saves its model to a draft through the budget."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import raykeep
from raykeep.integrations import base_models, patching, ray_groups
from raykeep.integrations.cure import parts, saving
from raykeep.util.log import ignoring

# A new process has yet to bind itself to its NUMA node.
_TRANSIENT = (*ray_groups.TRANSIENT, "train_utils.rl.actors:_SET_AFFINITY")


@dataclass(frozen=True)
class Saves:
    output: str  # as CURE spells it
    draft: str
    budget: int | str


def kept(actor_class: Any, saves: Saves) -> Any:
    base = actor_class.__ray_actor_class__
    cls = type(
        base.__name__, (_Rank, base), {"__module__": base.__module__, "raykeep_saves": saves}
    )
    return raykeep.wrap(
        cls,
        setup=["init_model_from_pretrained", "_set_pad_token_id"],
        readonly=["forward", "empty_cache", "save_model", "raykeep_figures"],
        transient=_TRANSIENT,
    ).options(name="policy", retry_errors=True)


class _Rank:
    raykeep_saves: ClassVar[Saves]
    strategy: Any
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        base_models.require_unchanged()
        saving.stage_saves(self.raykeep_saves.budget)
        super().__init__(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        saves = self.raykeep_saves

        def save(
            save: Callable[..., Any], model: Any, tokenizer: Any, output_dir: Any, **more: Any
        ) -> Any:
            is_the_output = os.path.abspath(output_dir) == os.path.abspath(saves.output)
            return save(model, tokenizer, saves.draft if is_the_output else output_dir, **more)

        with patching.wrap(self.strategy, "save_model", save):
            return super().save_model(*args, **kwargs)  # type: ignore[misc]

    def raykeep_train_part(self, part: range, *args: Any) -> bool:
        return parts.train(self, part, *args)

    def raykeep_figures(self) -> dict[str, float]:
        """Return what DeepSpeed knows of the last update."""
        with ignoring(AttributeError, TypeError):  # there was none
            engine = self.model.model
            return {"grad_norm": float(engine.get_global_grad_norm()), "lr": engine.get_lr()[0]}
        return {}
