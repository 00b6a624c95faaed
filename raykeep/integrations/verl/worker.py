"""Defines the kept rank that holds one of verl's colocated workers, and says what each call is."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.distributed import fsdp

import raykeep
from raykeep.integrations import base_models
from raykeep.integrations.verl import rebuilding
from raykeep.integrations.verl.transfer import Sender

# By the end of a method's name, as verl puts the role's in front. Any other call is replayed.
_ROLES: dict[Any, tuple[str, ...]] = {
    raykeep.setup: ("_init_model", "_reset", "_set_loss_fn"),
    raykeep.push: ("_update_weights", "_execute_checkpoint_engine"),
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

# What verl's own workers build for themselves. Any other attribute of a worker is state.
_REBUILT = {
    *("config", "role", "actor", "ref", "rollout", "engine", "loss_fn", "checkpoint_engine"),
    *("model_config", "engine_config", "optimizer_config", "checkpoint_config", "device_name"),
    *("profiler", "profiler_config", "profiler_tool_config", "_omega_profiler_config"),
    *("distillation_config", "distillation_enabled", "enable_routing_replay", "flops_counter"),
    *("base_sync_done", "layered_summon", "peft_merge", "_strategy_handlers"),
    *("_is_actor", "_is_ref", "_is_rollout"),
}


class Rank(raykeep.KeptActor):
    """Its state is each trained role's model, optimizer and schedule, and what a worker adds.

    That is an attribute of a project's subclass, or the old policy of `separate_async`.
    """

    transient = ("worker", "sender")

    def __init__(self, cls: type, variables: dict[str, str], *, has_queue: bool) -> None:
        os.environ.update(variables)
        if has_queue:
            _journal_the_transfers()
        self.worker = cls()
        self.sender: Sender | None = None
        self._adopt_the_additions()

    def on_change(self, old: object, new: object) -> None:
        """Keep the trained state. Of what may change, only the optimizers' settings are in it."""

    @raykeep.readonly
    def __ray_call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """verl asks in this way where the rank is."""
        return function(self.worker, *args, **kwargs)

    @raykeep.push
    async def push(self, *arguments: Any) -> dict[str, Any] | None:
        self._hand_the_additions_back()
        workers = self.worker.worker_dict.values()
        self.sender = self.sender or Sender(next(w for w in workers if getattr(w, "actor", None)))
        return await self.sender.push(*arguments)

    @raykeep.readonly
    def free_the_gpu(self) -> None:
        from verl.utils.memory_utils import aggressive_empty_cache

        aggressive_empty_cache(force_sync=True)

    @raykeep.readonly
    def export(self, path: Path, budget: int | str) -> None:
        model, config = vars(self)["model"], self._engines()["actor"].model_config
        with ExitStack() as stack:
            # verl may have loaded a temporary copy of the base.
            for each in getattr(model, "peft_config", {}).values():
                stack.enter_context(patch.object(each, "base_model_name_or_path", config.path))
            raykeep.checkpoint.export(model, path, config.get_processor(), budget=budget)

    def _engines(self) -> dict[str, Any]:
        trained = ((r, getattr(w, "actor", w)) for r, w in self.worker.worker_dict.items())
        return {
            "critic" if r == "critic" else "actor": w.engine for r, w in trained if w is not None
        }

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Undo what a read-only call leaves behind, since a replay leaves that call out.

        That is `train()` or `eval()`, and the weights that FSDP has gathered. The next update
        would use those, even after `separate_async` has swapped the old policy out again.
        """
        models = (vars(self)[name] for name in ("model", "critic_model") if name in vars(self))
        modes = [(module, module.training) for each in models for module in each.modules()]
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode
                _reshard(module)

    def _sparing(self) -> Any:
        workers = self.worker.worker_dict.values()
        return rebuilding.sparing(workers, lambda: self._engines().values())

    def _adopt_the_state(self) -> None:
        for role, engine in self._engines().items():
            prefix = "" if role == "actor" else f"{role}_"
            parts = {"model": "module", "optimizer": "optimizer", "schedule": "lr_scheduler"}
            for name, theirs in (parts | {"scaler": "scaler"}).items():
                if (part := getattr(engine, theirs, None)) is not None:
                    setattr(self, prefix + name, part)

    def _additions(self) -> dict[str, dict[str, Any]]:
        """Return each role's attributes that are not verl's. All workers have those of the base."""
        theirs, workers = _REBUILT | vars(self.worker).keys(), self.worker.worker_dict.items()
        added = {r: {n: v for n, v in vars(w).items() if n not in theirs} for r, w in workers}
        return {role: each for role, each in added.items() if each}

    def _adopt_the_additions(self) -> None:
        if (additions := self._additions()) or "additions" in vars(self):
            self.additions = additions

    def _hand_the_additions_back(self) -> None:
        """A load replaces the values that it cannot fill in place."""
        for role, additions in vars(self).get("additions", {}).items():
            vars(self.worker.worker_dict[role]).update(additions)

    def _allocate_as_after_a_push(self) -> None:
        """verl trains with the allocator as its push leaves it, and a replay makes no push."""
        from verl.utils.device import set_expandable_segments

        if any(getattr(each, "rollout", None) for each in self.worker.worker_dict.values()):
            set_expandable_segments(True)


def _reshard(module: Any) -> None:
    if isinstance(module, fsdp.FSDPModule):
        module.reshard()
    elif isinstance(module, fsdp.FullyShardedDataParallel) and (handle := module._handle):
        is_sharded = handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard")
        if is_sharded and not handle.needs_unshard():
            handle.reshard(True)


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
        self._hand_the_additions_back()
        with (
            self._leaving_no_trace() if role is raykeep.readonly else nullcontext(),
            self._sparing() if role is raykeep.setup else nullcontext(),
        ):
            result = getattr(self.worker, name)(*args, **kwargs)
        if role is raykeep.setup:
            base_models.require_unchanged()
            self._adopt_the_state()
            self._allocate_as_after_a_push()
        self._adopt_the_additions()
        return result

    method.__name__ = name
    return role(method) if role else method
