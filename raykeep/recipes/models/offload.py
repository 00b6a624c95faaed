"""Lends a GPU to the rollout engine between updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def move(model: Any, optimizer: torch.optim.Optimizer, device: torch.device | str) -> None:
    """A tensor at a time, each freed as it arrives, so that neither side ever holds two copies."""
    model.to(device)
    for state in optimizer.state.values():
        for key in list(state):
            state[key] = state[key].to(device)
    torch.cuda.empty_cache()


@contextmanager
def on(device: torch.device, model: Any, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    move(model, optimizer, device)
    try:
        yield
    finally:
        move(model, optimizer, "cpu")
