"""Defines the reference actor, the frozen model of the KL term."""

from contextlib import nullcontext

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models import offload, sharding
from raykeep.recipes.models.building import build
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.logprobs import token_logprobs
from raykeep.recipes.roles.process import prepare_process


class Reference(raykeep.KeptActor):
    transient = ("config", "model", "device")

    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        self.device = prepare_process(config, "reference", config.reference.ranks, config.seed)
        self.config = config
        bf16 = config.training.bf16
        dtype = torch.bfloat16 if bf16 else torch.float32
        built = build(pretrained, self.device, dtype, bf16=bf16, frozen=True)
        built.read_weights()
        self.model = built.model
        if self._shares_a_gpu():
            offload.move(self.model, None, "cpu")

    def _shares_a_gpu(self) -> bool:
        return self.config.rollout.colocate and self.config.reference.ranks == 1

    @raykeep.readonly
    def ready(self) -> None:
        pass

    @raykeep.readonly
    def logprobs(self, samples: Samples) -> Tensor:
        logprobs = torch.zeros(samples.completion_mask.shape)
        with offload.on(self.device, self.model, None) if self._shares_a_gpu() else nullcontext():
            for rows, weight in sharding.own_rows(len(samples), self.config.reference.micro_batch):
                found = token_logprobs(self.model, samples, rows, self.config)
                if weight:
                    logprobs[rows] = found.cpu()
        return sharding.summed(logprobs)
