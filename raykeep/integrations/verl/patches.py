"""Lists the names of verl's that raykeep patches or relies on, and finds those that are gone."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.actor import ActorClass

from raykeep.integrations import patching

V1_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
LEGACY_TRAINER = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"

# The level Actors needs all of these, by their module or class. The level Checkpoints needs none.
_OF_BOTH = {
    "verl.single_controller.ray.base:RayWorkerGroup": "_init_with_resource_pool",
    "verl.single_controller.base.decorator:": "MAGIC_ATTR",
    "verl.workers.rollout.replica:RolloutReplica": "init_hybrid init_standalone",
    "verl.workers.rollout.replica:": "TokenOutput",
    "verl.checkpoint_engine:CheckpointEngineManager": (
        "update_weights abort_replicas resume_generation_replicas "
        "release_kv_cache_replicas resume_kv_cache_replicas"
    ),
    "verl.checkpoint_engine:": "CheckpointEngineRegistry",
    "verl.checkpoint_engine:CheckpointEngine": (
        "wire_format prepare build_topology init_process_group finalize"
    ),
    "verl.checkpoint_engine.base:CheckpointEngineWorker": "update_weights",
    "verl.utils.ray_utils:": "auto_await",
    "verl.experimental.agent_loop:AgentLoopManager": "generate_sequences",
    "verl.experimental.agent_loop:": "AgentLoopWorker",
    "verl.experimental.reward_loop.reward_loop:": "RewardLoopWorker",
    "verl.trainer.ppo.v1.agent_loop_tq:": "AgentLoopWorkerTQ",
    "verl.trainer.ppo.v1.trainer_base:": "PPOTrainer",
    "verl.trainer.ppo.ray_trainer:": "RayPPOTrainer",
    "verl.workers.engine_workers:ActorRolloutRefWorker": "init_model update_weights start_profile",
    "verl.workers.engine.fsdp:FSDPEngine": "_build_module",
    "verl.utils.tracking:Tracking": "__init__ log",
    "verl.utils.skip:SkipManager": "set_step",
    "verl.utils.memory_utils:": "aggressive_empty_cache",
    "verl.utils.tensordict_utils:": "get_tensordict get_non_tensor_data assign_non_tensor_data",
    "verl.utils.device:": "set_expandable_segments",
}
_OF_V1 = {
    V1_TRAINER: (
        "_load_checkpoint _save_checkpoint on_init_end on_step_begin fit step "
        "_add_batch_to_generate _submit_batch_to_rollout _reissue_inflight_prompts"
    ),
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer": "sample",
    "verl.experimental.separation.engine_workers:DetachActorWorker": "clear_cpu_model",
    "verl.trainer.ppo.v1.trainer_separate_async:PPOTrainerSeparateAsync": "_compute_old_log_prob",
    "verl.trainer.ppo.v1.agent_loop_tq:AgentLoopWorkerTQ.__ray_actor_class__": (
        "generate_sequences _run_prompt _run_agent_loop"
    ),
    "verl.utils.transferqueue_utils:": (
        "TQ_INITIALIZED kv_batch_meta2batch_meta batch_meta2kv_batch_meta "
        "_meta_to_realdata _update_meta_with_output"
    ),
}
_OF_LEGACY = {LEGACY_TRAINER: "_load_checkpoint _save_checkpoint fit"}


def missing(*, is_v1: bool) -> list[str]:
    """Return the names that this verl lacks, of those that one of its two trainers needs."""
    return patching.missing(_OF_BOTH | (_OF_V1 if is_v1 else _OF_LEGACY))


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, cls.__subclasses__()))


@contextmanager
def undone_afterwards() -> Iterator[None]:
    """Put the classes back at the block's end, since the process may run another training."""
    owners = filter(
        lambda each: isinstance(each, type), map(patching.find, _OF_BOTH | _OF_V1 | _OF_LEGACY)
    )
    before = {cls: dict(vars(cls)) for cls in {ActorClass}.union(*map(_with_subclasses, owners))}
    try:
        yield
    finally:
        for cls, then in before.items():
            for name, now in [*vars(cls).items()]:
                if name not in then:
                    delattr(cls, name)
                elif now is not then[name]:
                    setattr(cls, name, then[name])
