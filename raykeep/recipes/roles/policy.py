"""Defines the policy actor, which trains the model and publishes its weights."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models import lora, offload, sharding
from raykeep.recipes.models.building import build
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.logprobs import token_logprobs
from raykeep.recipes.roles.objective import objective, sample_weights
from raykeep.recipes.roles.process import backward, prepare_process


class Policy(raykeep.KeptActor):
    transient: ClassVar[tuple[str, ...]] = ("config", "pretrained", "device")

    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        self.device = prepare_process(config, "policy", config.policy.ranks, config.seed)
        self.config = config
        self.pretrained = pretrained
        self.model = self._model()
        if config.training.gradient_checkpointing:
            _recompute_activations(self.model)
        self.optimizer = torch.optim.AdamW(
            [each for each in self.model.parameters() if each.requires_grad],
            lr=config.training.learning_rate,
            weight_decay=config.training.weight_decay,
            fused=True,
        )
        if config.rollout.colocate:
            offload.move(self.model, self.optimizer, "cpu")

    def _model(self) -> Any:
        # In float32: bfloat16 would round small updates away.
        built = build(self.pretrained, self.device, torch.float32, bf16=self.config.training.bf16)
        if not raykeep.restoring():
            built.read_weights()
        return built.model

    @raykeep.readonly
    def ready(self) -> None:
        pass

    def train(
        self,
        samples: Samples,
        advantages: Tensor,
        reference: Tensor | None,
        learning_rate: float,
        publish: bool = False,
    ) -> dict[str, Any]:
        """Update, and perhaps publish a `version`, which in its own call would cost a digest."""
        stats = self.update(samples, advantages, reference, learning_rate)
        return {**stats, "version": self.publish()} if publish else stats

    def update(
        self, samples: Samples, advantages: Tensor, reference: Tensor | None, learning_rate: float
    ) -> dict[str, float]:
        """Update on one batch, which every rank is given whole. Returns the last statistics."""
        training, parameters = self.config.training, self.optimizer.param_groups[0]
        parameters["lr"] = learning_rate
        old: dict[int, Tensor] = {}  # from the first pass, whose weights are those that sampled
        lent, skipped = self.config.rollout.colocate, 0
        with offload.on(self.device, self.model, self.optimizer) if lent else nullcontext():
            for _ in range(training.updates):
                stats = self._accumulate(samples, advantages, reference, old)
                norm = torch.nn.utils.clip_grad_norm_(parameters["params"], training.max_grad_norm)
                norm = sharding.whole(norm)
                if norm.isfinite():  # one overflow must not poison the weights
                    self.optimizer.step()
                else:
                    skipped += 1
                self.optimizer.zero_grad()
        parameters["lr"] = training.learning_rate  # as built, so that a resume may change it
        totals = sharding.summed(torch.tensor(list(stats.values()), dtype=torch.float64))
        result = {**dict(zip(stats, totals.tolist(), strict=True)), "grad_norm": norm.item()}
        return result | {"skipped_updates": skipped} if skipped else result

    def _accumulate(
        self, samples: Samples, advantages: Tensor, reference: Tensor | None, old: dict[int, Tensor]
    ) -> Counter[str]:
        config, training, device = self.config, self.config.training, self.device
        stats: Counter[str] = Counter()
        shares = sample_weights(
            training.loss_type, samples.completion_mask, config.sampling.max_new_tokens
        ).to(device)
        for rows, weight in sharding.own_rows(len(samples), config.policy.micro_batch):
            logprobs = token_logprobs(self.model, samples, rows, config)
            terms = objective(
                logprobs,
                old.setdefault(rows.start, logprobs.detach()),
                logprobs.detach() if reference is None else reference[rows].to(device),
                samples.logprobs[rows].to(device),
                advantages[rows].to(device),
                samples.completion_mask[rows].to(device),
                clip=training.clip,
                kl_weight=training.kl_weight,
                importance_cap=training.importance_cap,
                clip_high=training.clip_high,
                sequence_ratio=training.importance_sampling_level == "sequence",
            )
            terms = replace(terms, loss=terms.loss * shares[rows])
            # FSDP takes the mean of the ranks' gradients.
            backward(terms.loss.sum() * (weight * sharding.size()) / len(samples))
            stats.update(
                {k: v.sum().item() * weight / len(samples) for k, v in vars(terms).items()}
            )
        return stats

    def publish(self) -> raykeep.Version:
        dtype = self.config.engine_dtype
        return raykeep.publish(self.model, keep=1, dtype=None if dtype == "float32" else dtype)

    @raykeep.readonly
    def save_model(self, run_folder: Path) -> None:
        tokenizer, budget = self.pretrained.tokenizer(), self.config.checkpoint.budget
        raykeep.checkpoint.export(self.model, run_folder / "model", tokenizer, budget=budget)


class AdapterPolicy(Policy):
    """The policy with LoRA. Only the adapter is kept; the rest comes from the model's files."""

    transient = ("model", "peft")

    def _model(self) -> Any:
        bf16, adapter = self.config.training.bf16, self.config.lora
        dtype = torch.bfloat16 if bf16 else torch.float32
        built = build(self.pretrained, self.device, dtype, bf16=bf16, adapter=adapter)
        built.read_weights()
        model, self.peft = built.model, built.peft
        self.adapter = torch.nn.ModuleList(lora.layers(model).values())
        return model

    def publish(self) -> raykeep.Version:
        return raykeep.publish(lora.weights(self.model), keep=1)

    @raykeep.readonly
    def save_model(self, run_folder: Path) -> None:
        """Write the adapter and the model. It is a launch's last call, as merging uses that up."""
        self.model.to(self.device)
        tokenizer, merge = self.pretrained.tokenizer(), self.config.lora.merge
        for name in ("adapter",) if merge else ("adapter", "model"):
            lora.save(self.peft, self.pretrained.name, run_folder / name, tokenizer)
        if merge:
            lora.remove(
                run_folder / "model", run_folder / "adapter"
            )  # from a launch that did not merge
            lora.merge(self.peft)
            super().save_model(run_folder)


def _recompute_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise raykeep.RaykeepError(f"{type(model).__name__} has no gradient checkpointing")
    if renamed := getattr(model, "activation_checkpointing_enable", None):
        renamed()
    else:  # the reentrant kind gives an adapter on frozen embeddings no gradient
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Each block decides whether to recompute, or in an older transformers the stack of them does.
    blocks = [each for each in model.modules() if _is_a(each, "GradientCheckpointingLayer")]
    stacks = [each for each in model.modules() if getattr(each, "gradient_checkpointing", False)]
    for module in blocks or stacks:
        # It does so only in training mode. It and what is inside it must stay without dropout.
        module.training = True
        for name, value in vars(module).items():
            if "drop" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def _is_a(module: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(module).__mro__)
