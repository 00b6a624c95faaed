"""Ranks without Ray, which train a model in each layout, save it as an actor does, and export it.

python -m tests.support.sharded_exports BASE FOLDER RANKS LAYOUT...
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed import fsdp
from transformers import AutoModelForCausalLM

from raykeep import checkpoint
from raykeep.checkpoint.collective import DefaultGroup
from raykeep.checkpoint.commit import WriteOptions
from raykeep.checkpoint.joint import RankPart, write_and_commit
from raykeep.checkpoint.wrappers import by_plain_names
from raykeep.state.capture import capture
from raykeep.state.live_objects import LiveObjects
from tests.support.exports import TOKENS, with_lora


def build(base, layout):
    torch.manual_seed(0)
    if "lora" in layout:
        return with_lora(base, use_rslora=True, modules_to_save=["norm"])
    return AutoModelForCausalLM.from_pretrained(base)


def wrapped(model, layout):
    def is_a_unit(module):
        own = next(module.parameters(recurse=False), None)
        is_trained = "lora" in layout and own is not None and own.requires_grad
        return type(module).__name__ == "LlamaDecoderLayer" or (is_trained and "orig" not in layout)

    if "ddp" in layout:
        return torch.nn.parallel.DistributedDataParallel(model)
    if "fsdp2" in layout:
        return fsdp.fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy(is_a_unit),
        device_id=torch.device("cpu"),
        use_orig_params="orig" in layout,
        sharding_strategy=fsdp.ShardingStrategy["NO_SHARD" if "whole" in layout else "FULL_SHARD"],
    )


def train(model, layout):
    """Returns the actor, and all of the model's weights."""
    if "zero" in layout:
        from tests.support.flat_sharded import Zero

        trainer = Zero(model, int(layout[4]))
        trainer.train([TOKENS] * 3)
        return SimpleNamespace(model=trainer.engine, inner=model), trainer.gathered()
    outer = wrapped(model, layout)
    optimizer = torch.optim.AdamW([each for each in outer.parameters() if each.requires_grad], 0.05)
    if "fsdp2" in layout:  # whose forward pass needs a GPU in torch 2.6
        for each in optimizer.param_groups[0]["params"]:
            each.grad = torch.ones_like(each)
    else:
        outer(input_ids=TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    state = outer.state_dict()
    whole = {n: e.full_tensor() if "fsdp2" in layout else e for n, e in state.items()}
    return SimpleNamespace(model=outer, inner=model, optimizer=optimizer), whole


def save_as_an_actor(actor, path):
    (live := LiveObjects(hold=False)).add_new(actor, {}, {})
    captured = capture(actor, live)
    layout = {"step": 1, "blocks": captured.blocks, **captured.for_export}
    part, draft = RankPart(captured.sources, captured.placed, layout), path.with_name("draft")
    commit = lambda: draft.rename(path) and None  # noqa: E731
    write_and_commit(DefaultGroup(), draft, part, {}, 1 << 22, WriteOptions(), commit)
    dist.barrier()


def work(rank, base, folder, ranks, layouts):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank), "RANK": str(rank)}
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=ranks)
    for layout in layouts:
        (home := folder / layout).mkdir(exist_ok=True)
        actor, whole = train(build(base, layout), layout)
        save_as_an_actor(actor, home / "saved")
        checkpoint.export(actor.model, home / "live")
        if rank == 0:
            weights = {name: each.clone() for name, each in by_plain_names(whole).items()}
            save_file(weights, home / "gathered.safetensors")
        if "fsdp1" in layout:
            try:
                checkpoint.export(actor.inner, home / "inner")
            except checkpoint.CheckpointError as error:
                (home / "refusal").write_text(str(error))
    dist.barrier()
    # No destroy_process_group: in torch 2.6 it holds the GIL and joins a thread that may need it.


if __name__ == "__main__":
    base, folder, ranks, *layouts = sys.argv[1:]
    arguments = base, Path(folder), int(ranks), layouts
    torch.multiprocessing.start_processes(work, arguments, int(ranks), start_method="fork")
