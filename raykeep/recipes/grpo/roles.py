"""The three actors of GRPO."""

import os
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.grpo import sharding
from raykeep.recipes.grpo.config import Config, Role
from raykeep.recipes.grpo.objective import objective
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.samples import Samples, token_logprobs


def _prepare_process(role: Role, processes: int, seed: int) -> None:
    # The roles take turns, so each may use every core. Ray would leave them one thread.
    cores = min(max(len(os.sched_getaffinity(0)) // processes, 1), 16)
    torch.set_num_threads(role.threads or int(role.num_cpus) or cores)
    torch.manual_seed(seed)
    if torch.cuda.is_available():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)


class Policy(raykeep.KeptActor):
    transient = ("config", "pretrained")

    def __init__(self, config: Config, pretrained: Pretrained) -> None:
        _prepare_process(config.policy, config.policy.ranks, config.seed)
        self.config = config
        self.pretrained = pretrained
        self.model = pretrained.model()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr=config.training.learning_rate,
            weight_decay=config.training.weight_decay,
            fused=True,
        )

    def train(self, samples: Samples, advantages: Tensor, reference: Tensor) -> dict[str, float]:
        """Update on one batch, which every rank is given whole. Returns the last statistics."""
        training, device = self.config.training, self.model.device
        old: dict[int, Tensor] = {}  # from the first pass, whose weights are those that sampled
        for _ in range(training.updates):
            stats: Counter[str] = Counter()
            for rows, weight in sharding.own_rows(len(samples), self.config.policy.micro_batch):
                logprobs = token_logprobs(
                    self.model, samples, rows, self.config.sampling.temperature
                )
                terms = objective(
                    logprobs,
                    old.setdefault(rows.start, logprobs.detach()),
                    reference[rows].to(device),
                    advantages[rows].to(device),
                    samples.completion_mask[rows].to(device),
                    clip=training.clip,
                    kl_weight=training.kl_weight,
                )
                # FSDP takes the mean of the ranks' gradients.
                (terms.loss.sum() * (weight * sharding.size()) / len(samples)).backward()
                stats.update(
                    {k: v.sum().item() * weight / len(samples) for k, v in vars(terms).items()}
                )
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), training.max_grad_norm)
            norm = sharding.whole(norm)
            if norm.isfinite():  # one overflow must not poison the weights
                self.optimizer.step()
            self.optimizer.zero_grad()
        totals = sharding.summed(torch.tensor(list(stats.values()), dtype=torch.float64))
        return {**dict(zip(stats, totals.tolist(), strict=True)), "grad_norm": norm.item()}

    def publish(self) -> raykeep.Version:
        return raykeep.publish(self.model, keep=1)

    @raykeep.readonly
    def save_model(self, folder: Path) -> None:
        tokenizer, budget = self.pretrained.tokenizer(), self.config.checkpoint.budget
        raykeep.checkpoint.export(self.model, folder, tokenizer, budget=budget)


class Reference(raykeep.KeptActor):
    transient = ("config",)

    def __init__(self, config: Config, pretrained: Pretrained) -> None:
        _prepare_process(config.reference, config.reference.ranks, config.seed)
        self.config = config
        self.model = pretrained.model(frozen=True)

    @raykeep.readonly
    def logprobs(self, samples: Samples) -> Tensor:
        temperature = self.config.sampling.temperature
        logprobs = torch.zeros(samples.completion_mask.shape)
        for rows, weight in sharding.own_rows(len(samples), self.config.reference.micro_batch):
            found = token_logprobs(self.model, samples, rows, temperature)
            if weight:
                logprobs[rows] = found.cpu()
        return sharding.summed(logprobs)


class Rollout(raykeep.KeptActor):
    # Its weights are the policy's: `load_weights` brings them back, and no checkpoint repeats them.
    transient = ("config", "model", "tokenizer", "stop_tokens")

    def __init__(self, config: Config, pretrained: Pretrained, replica: int = 0) -> None:
        # A random stream for each replica, which raykeep keeps through that replica's deaths.
        _prepare_process(config.rollout, config.rollout.replicas, config.seed + (replica << 20))
        self.config = config
        self.tokenizer = pretrained.tokenizer()
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.model = pretrained.model(frozen=True)
        stops = self.model.generation_config.eos_token_id
        stops = {*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id}
        self.stop_tokens = sorted(stops - {None})
        # The model's own top-k, top-p or penalties would make this another policy than is trained.
        self.model.generation_config = type(self.model.generation_config)(
            max_new_tokens=config.sampling.max_new_tokens,
            eos_token_id=self.stop_tokens,
            pad_token_id=self.tokenizer.pad_token_id,
        )

    @raykeep.latest
    def load_weights(self, version: raykeep.Version) -> None:
        version.load(self.model)

    @raykeep.readonly
    def generate(self, prompts: list[str], *, greedy: bool = False) -> Samples:
        encoded = self._encode(prompts)
        width = encoded["input_ids"].shape[1]
        sampling = {"do_sample": True, "temperature": self.config.sampling.temperature, "top_k": 0}
        size = self.config.rollout.micro_batch
        rows = []
        for start in range(0, len(prompts), size):
            inputs = {k: v[start : start + size].to(self.model.device) for k, v in encoded.items()}
            rows += self.model.generate(**inputs, **({} if greedy else sampling)).cpu()
        tokens = torch.nn.utils.rnn.pad_sequence(
            rows, batch_first=True, padding_value=self.tokenizer.pad_token_id
        )
        stops = torch.isin(tokens[:, width:], torch.tensor(self.stop_tokens))
        generated = stops.cumsum(dim=1) - stops.long() == 0
        texts = self.tokenizer.batch_decode(tokens[:, width:], skip_special_tokens=True)
        attention = torch.cat([encoded["attention_mask"].bool(), generated], dim=1)
        return Samples(tokens, attention, width, texts, stops.any(dim=1).tolist())

    def _encode(self, prompts: list[str]) -> dict[str, Tensor]:
        tokenizer, system = self.tokenizer, self.config.task.system
        if is_chat := tokenizer.chat_template is not None:
            opening = [] if system is None else [{"role": "system", "content": system}]
            chats = [[*opening, {"role": "user", "content": prompt}] for prompt in prompts]
            prompts = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, tokenize=False
            )
        encoded = tokenizer(
            prompts,
            add_special_tokens=not is_chat,
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )
        return {key: encoded[key] for key in ("input_ids", "attention_mask")}
