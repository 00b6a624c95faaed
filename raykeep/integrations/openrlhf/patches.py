"""Lists the names of OpenRLHF's that raykeep replaces or calls, so that a start can check them."""

MAIN = "openrlhf.cli.train_ppo_ray"
GROUP = "openrlhf.trainer.ray.launcher:RayActorGroup"
STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
BASE_TRAINER = "openrlhf.trainer.ppo_trainer:BasePPOTrainer"
ASYNC_TRAINER = "openrlhf.trainer.ppo_trainer_async:PPOTrainerAsync.__ray_actor_class__"
ENGINE = "openrlhf.trainer.ray.vllm_engine:RolloutRayActor.__ray_actor_class__"
POLICY = "openrlhf.trainer.ray.ppo_actor:PolicyModelActor.__ray_actor_class__"
_CRITIC = "openrlhf.trainer.ray.ppo_critic:CriticModelActor.__ray_actor_class__"
_OF_A_TRAINED_ROLE = "reload_states offload_states save_checkpoint save_model"

# Without one of these, the command runs as it was given.
OF_ANY_LEVEL = {
    GROUP: "async_init_model_from_pretrained async_run_method",
    STRATEGY: "save_ckpt load_ckpt",
    BASE_TRAINER: (
        "fit init_checkpoint_states restore_best_checkpoint_state save_logs_and_checkpoints"
    ),
    POLICY: _OF_A_TRAINED_ROLE,
    _CRITIC: _OF_A_TRAINED_ROLE,
    "openrlhf.trainer.ppo_utils.samples_generator:SamplesGenerator": "generate_samples",
}
OF_THE_ASYNC_TRAINER = {ASYNC_TRAINER: "fit"}
# Without one of these, the level is Checkpoints.
OF_ACTORS = {
    GROUP: "_initiate_actors async_run_method_batch",
    BASE_TRAINER: "train_step",
    POLICY: "init_model_from_pretrained execute_batch empty_cache broadcast_to_vllm",
    "openrlhf.trainer.ppo_trainer:PPOTrainer.__ray_actor_class__": "evaluate",
    ENGINE: (
        "init_process_group update_weight update_weight_cuda_ipc reset_prefix_cache sleep wake_up "
        "get_num_unfinished_requests generate_responses"
    ),
}
