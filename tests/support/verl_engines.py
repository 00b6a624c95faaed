"""verl's own FSDP engine as an actor for `resizing.launches`, with no Ray."""

import torch
import torch.distributed as dist


class Engine:
    transient = ("engine",)

    def __init__(self, launch, path, *, lora_rank=0, shard_size=-1, **options):
        from verl.trainer.config import CheckpointConfig
        from verl.workers import config
        from verl.workers.engine.fsdp import FSDPEngineWithLMHead

        eager = {"attn_implementation": "eager"}
        model = config.HFModelConfig(path=str(path), override_config=eager, lora_rank=lora_rank)
        options["fsdp_size"] = -1 if dist.get_world_size() % shard_size else shard_size
        self.engine = engine = FSDPEngineWithLMHead(
            model,
            config.FSDPEngineConfig(use_torch_compile=False, **options),
            config.FSDPOptimizerConfig(lr=1e-2, lr_warmup_steps=9, total_training_steps=99),
            CheckpointConfig(),
        )
        engine.initialize()
        self.model, self.optimizer = engine.module, engine.optimizer
        self.schedule = engine.lr_scheduler

    def train(self):
        with self.engine.train_mode():
            with torch.autocast("cpu"):
                logits = self.model(torch.randint(9, (2, 5)), use_cache=False).logits
            logits.square().mean().backward()
            self.engine.optimizer_step()
            self.engine.lr_scheduler_step()

    def whole(self):
        found = {"schedule": (self.schedule.last_epoch, self.optimizer.param_groups[0]["lr"])}
        for name, each in self.model.named_parameters():
            held = self.optimizer.state.get(each, {}) if each.numel() else {}
            for entry in ("weight", "exp_avg", "exp_avg_sq", "step"):
                found[name, entry] = self.gathered(each, (held | {"weight": each}).get(entry))
        return found

    def gathered(self, parameter, tensor):
        if hasattr(tensor, "full_tensor"):
            return tensor.detach().full_tensor().clone()
        group = self.engine.device_mesh.get_group("fsdp")
        own = None if tensor is None else tensor.detach().clone()
        dist.all_gather_object(parts := [None] * group.size(), own, group)
        if not (parts := [each for each in parts if each is not None]):
            return None
        whole = torch.cat([each.flatten() for each in parts])
        if not parts[0].dim():
            return whole.unique()
        return whole[: sum(getattr(parameter, "_numels", [len(whole)]))]
