"""The process-wide random generators of Python, NumPy and torch."""

import pickle
import random
import sys
from typing import Any

import numpy.random

# By generator. The values compare with ==.
States = dict[str, Any]


def capture() -> States:
    """Never imports torch or starts CUDA: a generator that does not exist yet is left out."""
    states: States = {
        "python": random.getstate(),
        "numpy": pickle.dumps(numpy.random.get_state(legacy=False)),
    }
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        if torch.cuda.is_initialized():
            states["cuda"] = [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()]
    return states


def changes(new: States, old: States) -> States:
    return {name: state for name, state in new.items() if old.get(name) != state}


def restore(states: States) -> None:
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        numpy.random.set_state(pickle.loads(states["numpy"]))
    if "torch" in states:
        import torch

        def as_tensor(state: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(state), dtype=torch.uint8)

        torch.set_rng_state(as_tensor(states["torch"]))
        if "cuda" in states and torch.cuda.is_available():
            torch.cuda.init()
            torch.cuda.set_rng_state_all(
                map(as_tensor, states["cuda"][: torch.cuda.device_count()])
            )
