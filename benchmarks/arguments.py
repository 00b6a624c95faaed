"""The argument that the benchmarks share."""

from pathlib import Path


def made_folder(text: str) -> Path:
    """Return FOLDER as an absolute path, and make it if it is not there."""
    folder = Path(text).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
