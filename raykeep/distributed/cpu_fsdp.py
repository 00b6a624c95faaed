"""Makes FSDP2 work on CPUs before torch 2.8, where three of its parts need a GPU."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist


def allow_fsdp_on_cpus() -> None:
    if torch.__version__ >= "2.8":
        return
    import_module("torch.distributed.fsdp")  # which registers its operators
    stream: Any = torch.cpu.Stream
    stream.record_event = stream.wait_event = lambda *_: None
    vars(dist)["reduce_scatter_tensor"] = partial(_with_a_mean, dist.reduce_scatter_tensor)
    copy = torch.ops.fsdp.split_with_sizes_copy
    vars(torch.ops.fsdp)["split_with_sizes_copy"] = partial(_unseen_by_autograd, copy)


def _with_a_mean(
    reduce_scatter: Any,
    output: Any,
    input: Any,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Add the mean to reduce-scatter, which gloo lacks."""
    if op == dist.ReduceOp.AVG:
        input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
    return reduce_scatter(output, input, op, group, async_op)


def _unseen_by_autograd(copy: Any, *args: Any, out: list[torch.Tensor], **kwargs: Any) -> None:
    """Keep autograd from taking a weight that is gathered again for one changed in place."""
    with ExitStack() as stack:
        for tensor in (each for each in out if not each.is_inference()):
            stack.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor))
        copy(*args, out=out, **kwargs)
