"""Makes kept classes of OpenRLHF's policy, critic, reference and reward model."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

import raykeep
from raykeep.integrations import base_models, ray_groups
from raykeep.integrations.openrlhf import in_rank
from raykeep.util.log import ignoring

ROLES = "policy", "reference", "reward", "critic"
_TRANSIENT = (
    *(*ray_groups.TRANSIENT, "tokenizer", "trainer.tokenizer", "trainer._model_update_group"),
    *("strategy.args", "trainer.args"),  # which follow the command
    "strategy.ds_device_mesh",
)
_COLLECTIVE_SECONDS = 3600  # OpenRLHF's own limit


def wait_until_ready(roles: Iterable[str]) -> None:
    """Return once those of these groups that the job has are built, and between two calls."""
    for role in roles:
        with ignoring(ValueError):
            ray.get([rank.__ray_ready__.remote() for rank in raykeep.get_actor(role)])


def _take_the_gpu(role: str, engines: Sequence[str]) -> None:
    """Keep OpenRLHF's order: the engines sleep before a model is built, and the critic is last."""
    ray.get([raykeep.get_actor(name).make_way.remote() for name in engines])
    if role == "critic":
        wait_until_ready(["policy"])


class _Rank:
    _role: str
    _engines: Sequence[str]  # those that sleep on its GPU
    _budget: int | str
    execute_batch: Callable[..., Any]

    def __init__(self, *args: Any) -> None:
        if self._engines and ray.get_runtime_context().was_current_actor_reconstructed:
            with ThreadPoolExecutor() as thread:  # whose calls are no part of the journal
                thread.submit(_take_the_gpu, self._role, self._engines).result()
        in_rank.stage_saves(self._budget)
        super().__init__(*args)

    @raykeep.setup
    def init_model_from_pretrained(self, *args: Any, **kwargs: Any) -> None:
        super().init_model_from_pretrained(*args, **kwargs)  # type: ignore[misc]
        base_models.require_unchanged()

    @raykeep.readonly
    def read_batch(self, *args: Any) -> Any:
        return self.execute_batch(*args)

    def load_checkpoint(self, folder: str) -> dict[str, Any]:
        return in_rank.load(self, folder)


def kept_class(actor_class: Any, engines: Sequence[str], budget: int | str) -> Any:
    """Return it with its options. A role that is not trained is read again from its files."""
    cls = actor_class.__ray_actor_class__
    role, is_trained = cls.__name__.removesuffix("ModelActor").lower(), hasattr(cls, "fit")
    own = {"__module__": __name__, "_role": role, "_engines": tuple(engines), "_budget": budget}
    kept = raykeep.wrap(
        type(cls.__name__, (_Rank, cls), own),
        readonly=["empty_cache", "get_*", *["save_*"] * is_trained],
        push=["broadcast_to_vllm"] * hasattr(cls, "broadcast_to_vllm"),
        transient=[*_TRANSIENT, *["model"] * (not is_trained)],
    )
    return kept.options(name=role, retry_errors=True, collective_timeout=_COLLECTIVE_SECONDS)
