"""Computes `model_weights`, the only hash of its base model that a run of release 0282e6c has."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

KEY = "model_weights"
_BLOCKS, _BLOCK_BYTES = 1024, 4096


def of_weights(files: Iterable[Path]) -> str:
    """Hash blocks that are spread over the files."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return digest.hexdigest()[:16]
