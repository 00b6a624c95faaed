"""Captures and restores the process-wide RNG states of Python, NumPy, torch and CUDA.

The process-wide settings that calls have changed go with them, as a replay needs both alike.
"""

import ctypes
import pickle
import random
from typing import Any

import numpy.random

from raykeep.state import process_settings
from raykeep.util.imported import imported

# By generator. The values compare with ==.
RngStates = dict[str, Any]
SETTINGS = "settings"  # the one key that is no generator's
_TWISTER_BYTES = 624 * 4 + 4  # its key and its position


def capture() -> RngStates:
    """Return the states. It never imports torch or starts CUDA, so those may be missing."""
    states: RngStates = {
        "python": _of_python(),
        "numpy": _of_numpy(),
        SETTINGS: process_settings.of_this_process.changed(),
    }
    if (torch := imported("torch")) is not None:
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        if torch.cuda.is_initialized():
            states["cuda"] = [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()]
    return states


_last_of_python: tuple[object, object] = None, None  # the twister's memory, and its state


def _of_python() -> object:
    """Return Python's state, which is as dear to ask for as NumPy's."""
    global _last_of_python
    source: Any = random._inst
    start, stop = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    memory = ctypes.string_at(id(source) + start, stop - start), source.gauss_next
    if memory != _last_of_python[0]:
        _last_of_python = memory, random.getstate()
    return _last_of_python[1]


_last_of_numpy = b"", b""  # the twister's memory, and the state that went with it


def _of_numpy() -> bytes:
    """Return NumPy's state. Asking takes a tenth of an empty call, so ask only if it has moved."""
    global _last_of_numpy
    source, memory = numpy.random.mtrand.get_bit_generator(), b""
    if type(source) is numpy.random.MT19937:
        memory = ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES)
        if memory == _last_of_numpy[0]:
            return _last_of_numpy[1]
    state = numpy.random.get_state(legacy=False)
    # A normal number that is held in reserve can be drawn without moving it.
    _last_of_numpy = b"" if state["has_gauss"] else memory, pickle.dumps(state)
    return _last_of_numpy[1]


def changes(new: RngStates, old: RngStates) -> RngStates:
    return {name: state for name, state in new.items() if old.get(name) != state}


def restore(states: RngStates) -> None:
    global _last_of_numpy
    _last_of_numpy = b"", b""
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
    if SETTINGS in states:  # last, as torch has then been imported if they need it
        process_settings.of_this_process.restore(states[SETTINGS])
