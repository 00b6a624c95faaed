"""Defines the kept rank that holds one of verl's colocated workers, and says what each call is."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import raykeep
from raykeep.integrations.verl import base_models

# By the end of a method's name, as verl puts the role's in front. Any other call is replayed.
_ROLES: dict[Any, tuple[str, ...]] = {
    raykeep.setup: ("_init_model", "_reset", "_set_loss_fn"),
    raykeep.push: ("_update_weights",),
    raykeep.readonly: (
        *("_log_prob", "_infer_batch", "_query_dispatch_info", "_query_collect_info"),
        *("_save_checkpoint", "_profile", "_dump_memory_snapshot"),
    ),
}
# The V1 trainer passes keys, and clears the samples behind them at each step's end.
_TRANSFERS = (
    *("kv_batch_meta2batch_meta", "_meta_to_realdata"),
    *("_update_meta_with_output", "batch_meta2kv_batch_meta"),
)


class Rank(raykeep.KeptActor):
    """Its state is each trained role's model, optimizer and schedule. verl rebuilds the rest."""

    transient = ("worker",)

    def __init__(self, cls: type, variables: dict[str, str], *, has_queue: bool) -> None:
        os.environ.update(variables)
        if has_queue:
            _journal_the_transfers()
        self.worker = cls()

    def on_change(self, old: object, new: object) -> None:
        """Keep the trained state. Of what may change, only the optimizers' settings are in it."""

    @raykeep.readonly
    def __ray_call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """verl asks in this way where the rank is."""
        return function(self.worker, *args, **kwargs)

    @raykeep.readonly
    def export(self, path: Path, budget: int | str) -> None:
        model, config = vars(self)["model"], self._engines()["actor"].model_config
        with ExitStack() as stack:
            # verl may have loaded a temporary copy of the base.
            for each in getattr(model, "peft_config", {}).values():
                stack.enter_context(patch.object(each, "base_model_name_or_path", config.path))
            raykeep.checkpoint.export(model, path, config.get_processor(), budget=budget)

    def _engines(self) -> dict[str, Any]:
        workers = self.worker.worker_dict.items()
        trained = {
            "critic" if r == "critic" else "actor": getattr(w, "actor", w) for r, w in workers
        }
        return {role: each.engine for role, each in trained.items() if each is not None}

    @contextmanager
    def _with_the_modes_put_back(self) -> Iterator[None]:
        """Each of verl's calls sets `train()` or `eval()` for itself, and leaves it so."""
        models = (vars(self)[name] for name in ("model", "critic_model") if name in vars(self))
        modes = [(module, module.training) for each in models for module in each.modules()]
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode

    def _adopt_the_state(self) -> None:
        for role, engine in self._engines().items():
            prefix = "" if role == "actor" else f"{role}_"
            parts = {"model": "module", "optimizer": "optimizer", "schedule": "lr_scheduler"}
            for name, theirs in (parts | {"scaler": "scaler"}).items():
                if (part := getattr(engine, theirs, None)) is not None:
                    setattr(self, prefix + name, part)


@cache
def _journal_the_transfers() -> None:
    import transfer_queue
    from verl.utils import transferqueue_utils

    transfer_queue.init()  # now, or a replay would be given the address of an earlier launch's
    transferqueue_utils.TQ_INITIALIZED = True
    for name in _TRANSFERS:
        setattr(
            transferqueue_utils, name, partial(raykeep.once, getattr(transferqueue_utils, name))
        )


def rank_class(cls: type) -> Any:
    """Return a `Rank` that has each method which verl dispatches to its worker class."""
    from verl.single_controller.base.decorator import MAGIC_ATTR

    members = inspect.getmembers(cls, inspect.isfunction)
    methods = {name: _forwarding(name) for name, each in members if hasattr(each, MAGIC_ATTR)}
    return type("VerlRank", (Rank,), {"__module__": __name__, **methods})


def _forwarding(name: str) -> Callable[..., Any]:
    role = next((role for role, ends in _ROLES.items() if name.endswith(ends)), None)

    def method(self: Rank, /, *args: Any, **kwargs: Any) -> Any:
        with self._with_the_modes_put_back() if role is raykeep.readonly else nullcontext():
            result = getattr(self.worker, name)(*args, **kwargs)
        if role is raykeep.setup:
            base_models.require_unchanged()
            self._adopt_the_state()
        return result

    method.__name__ = name
    return role(method) if role else method
