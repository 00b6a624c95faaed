"""FSDP2 on CPUs, which before torch 2.8 stops at two things that only GPUs have."""

from typing import Any

import torch
import torch.distributed as dist


def allow_fsdp_on_cpus() -> None:
    """Gives the CPU's stream its empty events, and gloo a mean. A later torch has both."""
    if torch.__version__ >= "2.8":
        return
    stream: Any = torch.cpu.Stream
    stream.record_event = stream.wait_event = lambda *_: None
    reduce_scatter = dist.reduce_scatter_tensor

    def with_a_mean(
        output: Any,
        input: Any,
        op: Any = dist.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        return reduce_scatter(output, input, op, group, async_op)

    vars(dist)["reduce_scatter_tensor"] = with_a_mean
