"""A torch.distributed job that knows nothing of raykeep. It pauses at a step until a gate opens."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--resume", type=Path)
arguments = parser.parse_args()
out, rank = arguments.out, int(os.environ["RANK"])

dist.init_process_group("gloo")
state = {"step": 0, "weights": torch.zeros(64)}
if arguments.resume:
    state = torch.load(arguments.resume / "state.pt")
reduced = []  # if Gloo's thread frees one, torch 2.6 can deadlock in destroy_process_group
for step in range(state["step"] + 1, 21):
    gradient = torch.rand(64, generator=torch.Generator().manual_seed(2 * step + rank))
    dist.all_reduce(gradient)
    reduced.append(gradient)
    state = {"step": step, "weights": 0.9 * state["weights"] + gradient}
    if rank == 0:
        print(f"step {step}", flush=True)
    if rank == 0 and step % 5 == 0:
        (folder := out / f"checkpoint-{step}").mkdir(exist_ok=True)
        torch.save(state, folder / "state.pt")
    if step == 15 and not (out / "gate").exists():
        (out / f"paused-{rank}").write_text(str(os.getpid()))
        while not (out / "gate").exists():
            time.sleep(0.02)
if rank == 0:
    torch.save(state["weights"], out / "result.pt")
dist.destroy_process_group()
