"""Keeps a resume from loading the driver's stored state over a file that this state maps.

The mark holds a copy of a mapped array. `load_state_dict` would write that copy to the file, or put
it in the mapping's place, where no later write reaches the file.
"""

from pathlib import Path
from typing import Any

import numpy

from raykeep.errors import Refused
from raykeep.state.full_hashes import fingerprints_of
from raykeep.state.mappings import Mappings


def with_live_mappings(stored: Any, built: Any, name: str, consent: Path) -> Any:
    """Return the `stored` state dict with the mapped arrays and tensors of the `built` one."""
    mappings = Mappings()

    def merged(stored: Any, built: Any, path: str) -> Any:
        if isinstance(stored, dict) and isinstance(built, dict):
            for key in stored.keys() & built.keys():
                stored[key] = merged(stored[key], built[key], f"{path}.{key}")
        elif type(stored) in (list, tuple) and type(built) is type(stored):
            pairs = enumerate(zip(stored, built, strict=False))
            firsts = [merged(*pair, f"{path}.{n}") for n, pair in pairs]
            return type(stored)([*firsts, *stored[len(built) :]])
        elif (found := mappings.of(built)) and hasattr(stored, "shape"):
            if found.is_writable and fingerprints_of({0: stored}) != fingerprints_of({0: built}):
                was_emptied = isinstance(built, numpy.memmap) and built.mode == "w+"
                if stored.shape != built.shape or not (was_emptied or consent.exists()):
                    raise _refusal(found.path, path, consent)
                (built if isinstance(built, numpy.ndarray) else built.detach())[...] = stored
            return built
        return stored

    return merged(stored, built, name)


def _refusal(file: str, attribute: str, consent: Path) -> Refused:
    return Refused(
        f"{file}, which the driver's {attribute} maps, has changed since it was saved. raykeep "
        "cannot tell who changed it, so it has left the file alone. If the script only reads it, "
        f'map it with mode "r". To overwrite it with the saved contents, create {consent} '
        "and resume"
    )
