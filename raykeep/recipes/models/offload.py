"""Moves a model and its optimizer off the GPU between updates, for the rollout engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def move(model: Any, optimizer: torch.optim.Optimizer | None, device: torch.device | str) -> None:
    """Move a tensor at a time, and free each as it arrives, so that none is ever held twice."""
    model.to(device)
    for state in optimizer.state.values() if optimizer else ():
        for key in list(state):
            state[key] = state[key].to(device)
    torch.cuda.empty_cache()


@contextmanager
def on(device: torch.device, model: Any, optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    move(model, optimizer, device)
    try:
        yield
    finally:
        move(model, optimizer, "cpu")
