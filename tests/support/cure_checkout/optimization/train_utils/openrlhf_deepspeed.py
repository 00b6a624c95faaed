"""Builds a ZeRO-3 engine, and saves its model by gathering all of it on rank 0."""

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.integrations.deepspeed import HfDeepSpeedConfig

ZERO = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}


class Actor(torch.nn.Module):
    """`model` is the engine."""

    def __init__(self, model):
        super().__init__()
        self.model = model


class DeepspeedStrategy:
    def __init__(self, args):
        self.args = args

    def is_rank_0(self):
        return dist.get_rank() == 0

    def prepare(self, pretrain):
        torch.manual_seed(0)
        deepspeed.init_distributed("gloo")
        _sharding = HfDeepSpeedConfig(ZERO)  # for as long as it lives
        model = AutoModelForCausalLM.from_pretrained(pretrain, torch_dtype=torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), lr=self.args.actor_learning_rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        parts = {"model": model, "optimizer": optimizer, "lr_scheduler": schedule}
        return Actor(deepspeed.initialize(**parts, config=ZERO)[0])

    def save_model(self, model, tokenizer, output_dir, **kwargs):
        module, whole = model.model.module, {}
        for name, parameter in module.named_parameters():
            with deepspeed.zero.GatheredParameters([parameter]):
                on_the_host = parameter.data.cpu()
                whole |= {name: on_the_host} if self.is_rank_0() else {}
        if self.is_rank_0():
            module.save_pretrained(output_dir, state_dict=whole, **kwargs)
            tokenizer.save_pretrained(output_dir)
