"""Decides whether an export may take the place of what is at its path."""

import os
from collections.abc import Iterable
from pathlib import Path

from raykeep.checkpoint import manifest
from raykeep.checkpoint.errors import CheckpointError


def require_replaceable(path: Path, origins: Iterable[object]) -> None:
    """Refuse all but an earlier export as it was written, which is none of the model's `origins`.

    Those are folders or names on the hub. A recovery reads the model that its run started from
    again, and an adapter is of no use without its base.
    """
    if not path.exists():
        return
    if foreign := _foreign_file(path):
        raise CheckpointError(
            f"{path} holds {foreign}, which no export wrote; choose another folder"
        )
    for origin in filter(None, origins):
        if _lies_in(Path(str(origin)).expanduser(), path):
            raise CheckpointError(
                f"{path} holds the model that these weights come from ({origin}), which an export "
                "never replaces; choose another folder"
            )


def _lies_in(model: Path, path: Path) -> bool:
    """A model's files may be links into another folder."""
    if not model.is_dir() or not (files := list(model.iterdir())):
        return False
    folders = {model, *(each.resolve().parent for each in files if each.is_file())}
    return any(map(path.samefile, folders))


def _foreign_file(path: Path) -> str | None:
    if not path.is_dir():
        return path.name
    if not manifest.is_checkpoint(path):
        return min(os.listdir(path), default=None)
    written = manifest.read_manifest(path)
    if others := set(os.listdir(path)) - set(written.layout.get("export", ())):
        return min(others)
    for name, shard in written.shards.items():  # `save_pretrained` gives its files the same names
        if (path / name).exists():
            with (path / name).open("rb") as file:
                header = file.read(shard.header_size)
            is_cut = len(header) < shard.header_size == 8 + int.from_bytes(header[:8], "little")
            if header and not is_cut and manifest.checksum(header) != shard.header_sum:
                return f"a {name}"
    return None
