"""Defines the reference actor, the frozen model of the KL term."""

import torch
from torch import Tensor

import raykeep
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models import sharding
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.logprobs import token_logprobs
from raykeep.recipes.roles.process import prepare_process


class Reference(raykeep.KeptActor):
    transient = ("config", "model")

    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        prepare_process(config.reference, config.reference.ranks, config.seed)
        self.config = config
        bf16 = config.training.bf16
        self.model = sharding.shard(pretrained.model(bf16=bf16).requires_grad_(False), bf16=bf16)

    @raykeep.readonly
    def logprobs(self, samples: Samples) -> Tensor:
        logprobs = torch.zeros(samples.completion_mask.shape)
        for rows, weight in sharding.own_rows(len(samples), self.config.reference.micro_batch):
            found = token_logprobs(self.model, samples, rows, self.config)
            if weight:
                logprobs[rows] = found.cpu()
        return sharding.summed(logprobs)
