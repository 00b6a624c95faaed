"""Puts a model that other code writes into its folder whole, beside whatever else is there.

A loader starts from one file: the weights if they are in one piece, or else their index. That file
changes in one rename, once all that it needs is in place. So after a kill at any point, a loader
finds all of the old weights or all of the new.
"""

import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raykeep.checkpoint.errors import CheckpointError
from raykeep.util import disk
from raykeep.util.log import ignored, ignoring

_CARD = "README.md"  # peft adds to the one that it finds
_WEIGHTS = re.compile(
    r"(?P<kind>model(?=.*\.safetensors)|pytorch_model(?=.*\.bin)|adapter_model)"
    r"(?P<shard>-\d{5}-of-\d{5}(\.new-[0-9a-f]{8})?)?\.(safetensors|bin)(?P<index>\.index\.json)?"
)


@contextmanager
def drafting(path: str | os.PathLike[str], *, writer: int = 0) -> Iterator[Path]:
    """Yield a new folder to save a model in, and then move what it holds to `path`.

    Files of the same names and the earlier weights are replaced, and all else in `path` stays.
    After an error in the block, `path` is as it was. Processes that may write the same model to
    one folder at once each give their own number as `writer`.
    """
    folder, name = Path(path).resolve(), f".raykeep-draft-{writer}"
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{path} is a file, and a model is saved to a folder")
    beside, inside = folder.parent / f".{folder.name}{name}", folder / name
    for each in (beside, inside):  # of a save that was killed
        disk.remove_tree(each)
    draft = inside if folder.exists() else beside
    draft.mkdir(parents=True, exist_ok=True)
    # A trainer may look for files next to the folder. At a mount point the draft stays inside.
    with ignoring(OSError):
        draft = draft.rename(beside)
    try:
        if has_a_card := (folder / _CARD).is_file():
            shutil.copyfile(folder / _CARD, draft / _CARD)
        yield draft
        if has_a_card and filecmp.cmpfiles(folder, draft, [_CARD], shallow=False)[0]:
            (draft / _CARD).unlink()
        for each in (*draft.rglob("*"), draft):
            disk.sync(each)
        _move(draft, folder)
    finally:
        disk.remove_tree(draft)


def _move(draft: Path, folder: Path) -> None:
    if not folder.exists():
        with ignoring(OSError):  # another writer has made it, or this disk renames only files
            draft.rename(folder)
    if not draft.exists():
        disk.sync(folder.parent)
        return
    folder.mkdir(exist_ok=True)
    names = sorted(os.listdir(draft))
    new = {name: found for name in names if (found := _WEIGHTS.fullmatch(name))}
    for name in names:
        if (draft / name).is_dir():
            _move(draft / name, folder / name)
        elif name not in new:
            (draft / name).replace(folder / name)
    for name, found in new.items():
        if found["index"] and (folder / name).exists():
            _lead_to_the_new_shards(draft / name, folder)
    for name in sorted(new, key=lambda name: not new[name]["shard"]):
        disk.sync(folder)
        (draft / name).replace(folder / name)
    kinds = {found["kind"] for found in new.values()}
    old = [_WEIGHTS.fullmatch(name) for name in os.listdir(folder) if name not in new]
    for found in sorted(filter(None, old), key=lambda found: bool(found["shard"])):
        if found["kind"] in kinds:
            disk.sync(folder)
            (folder / found[0]).unlink(missing_ok=True)
    disk.sync(folder)


def _lead_to_the_new_shards(index: Path, folder: Path) -> None:
    """Have the folder's index name the new shards by other names, while they take the old ones'."""
    document, mark = json.loads(index.read_bytes()), f".new-{uuid.uuid4().hex[:8]}"
    files = document["weight_map"]
    others = {name: Path(name).stem + mark + Path(name).suffix for name in set(files.values())}
    for name, other in others.items():
        try:
            os.link(index.with_name(name), folder / other)
        except OSError as error:  # a file system without hard links
            ignored(error)
            shutil.copyfile(index.with_name(name), folder / other)
            disk.sync(folder / other)
    document["weight_map"] = {key: others[name] for key, name in files.items()}
    disk.sync(folder)
    text = json.dumps(document).encode()
    disk.replace_file(folder / index.name, text, scratch=index.with_name(mark))
