"""Says what verl's driver holds from one step to the next, and stores the part that is verl's own.

The rest is left to the run's keeper of variables: the variables of `fit`, and whatever a project
has added to the trainer, its data set or its samplers.
"""

import sys
from collections.abc import Iterator
from typing import Any

from ray.actor import ActorHandle

import raykeep
from raykeep.integrations.verl.batches import Batches, has_ended
from raykeep.integrations.verl.prompts import WaitingPrompts

_VERSION = 2
_OF_FIT = "epoch", "current_epoch", "is_last_step", "logger", "progress_bar", "*_step_profile"
# Each launch makes its own of these, or `TrainerState` has them.
_OF_THE_TRAINER = (
    *("config", "global_steps", "tokenizer", "processor", "kl_ctrl_in_reward", "timing_raw"),
    *("train_dataloader", "train_dataloader_it", "val_dataloader", "_restored_tq_prompt_count"),
    *("train_dataset.config", "val_dataset.config"),
    *("logger", "validation_generations_logger", "dapo_filtered_reward_logger"),
    *("actor_rollout_wg", "critic_wg", "ref_policy_wg", "role_worker_mapping", "current_mode"),
    *("resource_pool_manager", "resource_pool_to_cls", "reward_loop_manager"),
    *("teacher_model_manager", "llm_server_manager", "standalone_server_manager"),
    *("checkpoint_manager", "standalone_checkpoint_manager", "_dump_executor", "_dump_futures"),
    *("max_steps_duration", "_pending_sync_metrics", "_rollout_moe_lb_metrics_accumulator"),
)
# Each poll of the queue fills these anew.
_OF_THE_BUFFER = (
    *("partitions", "pending_keys", "running_keys", "finished_keys", "failure_keys"),
    *("prompt_global_steps", "_dapo_classification_cache"),
)
# OmegaConf's caches, and the rows of an Arrow table, which never change.
_ANYWHERE = "*._flags_cache", "*._metadata.resolver_cache", "*._data._batches"
_DATASET, _SAMPLER = "self.train_dataset", "self.train_dataloader.sampler"
_ADVICE = (
    "Under verl, put that name in `raykeep_transient` instead, a tuple in the class of the "
    "trainer, the data set or the sampler"
)


def watch(run: raykeep.Run, trainer: Any) -> None:
    """Have the run keep, or refuse, each change of the steps that `TrainerState` lacks."""
    from torchdata.stateful_dataloader.sampler import RandomSampler
    from torchdata.stateful_dataloader.stateful import Stateful

    loader = trainer.train_dataloader
    run.loop_is_in("verl", advice=_ADVICE)
    run.transient(*_OF_FIT, *_ANYWHERE, *(f"self.{name}" for name in _OF_THE_TRAINER))
    run.transient(*(f"self.replay_buffer.{name}" for name in _OF_THE_BUFFER))
    for each in (trainer, loader.dataset, loader.sampler, getattr(trainer, "replay_buffer", None)):
        names = getattr(each, "raykeep_transient", ())
        run.transient(*[names] if isinstance(names, str) else names)

    why = None
    if loader.num_workers:
        why = (
            "the loader's workers read ahead, so a resume would give other batches. Set "
            "data.dataloader_num_workers=0"
        )
    run.watch(_DATASET, loader.dataset, refuse=why)
    if isinstance(loader.sampler, RandomSampler):
        run.transient(f"{_SAMPLER}.generator")  # which the loader's state has
    elif not isinstance(loader.sampler, Stateful):
        why = (
            "a resume would draw the epoch's order again from the later value. Give the sampler "
            "a state_dict and a load_state_dict that bring back its place"
        )
    run.watch(_SAMPLER, loader.sampler, refuse=why)
    run.watch("self", trainer)
    _warn_of_plain_actors(trainer)


def is_the_projects(trainer: Any, method: str) -> bool:
    return not getattr(type(trainer), method).__module__.startswith("verl.")


def _warn_of_plain_actors(trainer: Any) -> None:
    """A project that loads checkpoints in a way of its own may load one into such an actor."""
    names = [
        f"self.{name}"
        for name, value in vars(trainer).items()
        if isinstance(value, ActorHandle)
        and f"self.{name}" not in getattr(trainer, "raykeep_transient", ())
    ]
    if names and is_the_projects(trainer, "_load_checkpoint"):
        print(
            f"raykeep: warning: a resume does not bring back the state of {', '.join(names)}, "
            "which is a plain Ray actor. If it has any, make its class a raykeep.KeptActor",
            file=sys.stderr,
        )


class Kept:
    """For `run.keep`, which would count all that a kept object holds as kept with it."""

    def __init__(self, state: "TrainerState") -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state.noted

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._state.load(stored)

    def on_change(self, old: object, new: object) -> None:
        """Keep all, since no setting of the loader or of the KL controller may change."""


class TrainerState:
    """The loader's place, the waiting prompts, the KL controller and the config's changes.

    They are as of the last `note`, since a snapshot may be taken while a step is under way.
    `before` is how far verl's count is ahead of the run's.
    """

    def __init__(
        self, trainer: Any, batches: Batches, prompts: WaitingPrompts | None, before: int
    ) -> None:
        self._trainer, self._batches, self._prompts = trainer, batches, prompts
        self._before = before
        self._settings: dict[tuple[Any, ...], Any] | None = None  # at the first step
        self._changes: dict[tuple[Any, ...], Any] = {}
        self.noted: dict[str, Any] = {}
        self.note()

    def note(self, *, has_returned: bool = False) -> None:
        trainer, (loader, epoch) = self._trainer, self._batches.place()
        if trainer.train_dataloader is not self._batches:
            raise raykeep.RaykeepError(
                "a step has replaced self.train_dataloader, and a resume would begin with the "
                "first one again. Keep one loader, and change its data set or its sampler"
            )
        if self._prompts:
            self._prompts.refresh()
        if (first := self._settings) is not None:
            now = dict(_flat(_plain(trainer.config)))
            keys = (key for key in first | now if first.get(key, ...) != now.get(key, ...))
            self._changes = {key: now.get(key, ...) for key in (*self._changes, *keys)}
        controller = getattr(trainer, "kl_ctrl_in_reward", None)
        self.noted = {
            "version": _VERSION,
            "before": self._before,
            "loader": loader,
            "epoch": epoch,
            "prompts": dict(self._prompts.rows) if self._prompts else {},
            "kl": dict(vars(controller)) if controller else None,
            "settings": self._changes,
            "has_returned": has_returned,
        }

    def load(self, state: dict[str, Any]) -> None:
        if state.get("version", 1) > _VERSION:
            raise raykeep.RaykeepError("a newer raykeep has stored this run's state of verl")
        if state.get("before", self._before) != self._before:  # after a rollback to step 0
            raise raykeep.RaykeepError(
                f"this run began after verl's step {state['before']}, and verl has now loaded its "
                f"own checkpoint of step {self._before}; move the later ones out of its way"
            )
        self.noted = state

    def restore(self, first: int, finished: int) -> None:
        """Put the state back, once the run has been resumed. Steps are counted as verl does."""
        state, per_epoch = self.noted, len(self._batches)
        # In version 1 a step was one batch.
        at = finished if finished == first or has_ended(state["loader"]) else finished - 1
        epoch = state.get("epoch", at // per_epoch - first // per_epoch)
        # V1 goes through the epochs by itself, with no loop over them.
        self._batches.go_to(state["loader"], 0 if self._prompts else epoch)
        self._changes = state.get("settings", {})
        if state["kl"] is not None:
            vars(self._trainer.kl_ctrl_in_reward).update(state["kl"])
        if self._prompts:
            self._prompts.restore(state.get("prompts", {}))

    def begin_steps(self) -> None:
        """Note the config as the loop begins, and make the changes of earlier launches' steps."""
        from omegaconf import OmegaConf, open_dict

        config = self._trainer.config
        self._settings = dict(_flat(_plain(config)))
        for key, value in self._changes.items():
            if value is not ...:
                OmegaConf.update(config, ".".join(key), value, merge=False, force_add=True)
            elif owner := OmegaConf.select(config, ".".join(key[:-1])):
                with open_dict(owner):
                    owner.pop(key[-1], None)


def _plain(config: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(config, resolve=False)


def _flat(values: dict[Any, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from (((str(key), *rest), each) for rest, each in _flat(value))
        else:
            yield (str(key),), value
