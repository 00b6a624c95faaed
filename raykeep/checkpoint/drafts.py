"""Puts a model that other code writes into its folder whole, beside whatever else is there.

A loader starts from one file: the weights if they are in one piece, or else their index. That file
changes in one rename, once all that it needs is in place. So after a kill at any point, a loader
finds all of the old weights or all of the new.
"""

import errno
import filecmp
import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from raykeep.checkpoint.errors import CheckpointError
from raykeep.util import disk
from raykeep.util.log import ignored, ignoring

_CARD = "README.md"  # peft adds to the one that it finds
_STATE = "trainer_state.json"  # with which a Trainer takes its checkpoint for whole
_NOT_OFFERED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV
_WEIGHTS = re.compile(
    r"(?P<kind>model(?=.*\.safetensors)|pytorch_model(?=.*\.bin)|adapter_model)"
    r"(?P<shard>-\d{5}-of-\d{5}(\.new-[0-9a-f]{8})?)?\.(safetensors|bin)(?P<index>\.index\.json)?"
)


@contextmanager
def drafting(
    path: str | os.PathLike[str], *, writer: int = 0, warn: Callable[[str], object] = warnings.warn
) -> Iterator[Path]:
    """Yield a new folder to save a model in, and then move what it holds to `path`.

    Files of the same names and the earlier weights are replaced, and all else in `path` stays.
    After an error in the block, `path` is as it was. Processes that may write the same model to
    one folder at once each give their own number as `writer`. On a disk that cannot move files
    safely, this yields `path` itself, and `warn` is told why.
    """
    folder, name = Path(path).resolve(), f"raykeep-draft-{writer}"
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{path} is a file, and a model is saved to a folder")
    # The Trainer uploads its folder in the background, but for the names that begin with `_`.
    beside, inside = folder.parent / f"_{folder.name}.{name}", folder / f"_{name}"
    for each in (beside, inside):  # of a save that was killed
        disk.remove_tree(each)
    draft = inside if folder.exists() else beside
    draft.mkdir(parents=True, exist_ok=True)
    # A trainer may look for files next to the folder. At a mount point the draft stays inside.
    with ignoring(OSError):
        draft = draft.rename(beside)
    if reason := _why_files_cannot_move(draft):
        disk.remove_tree(draft)
        warn(f"a kill can leave half of a save in {folder.parent}, since {reason}")
        folder.mkdir(exist_ok=True)
        yield folder
        return
    try:
        if has_a_card := (folder / _CARD).is_file():
            shutil.copyfile(folder / _CARD, draft / _CARD)
        yield draft
    except BaseException:
        disk.remove_tree(draft)
        raise
    if has_a_card and filecmp.cmpfiles(folder, draft, [_CARD], shallow=False)[0]:
        (draft / _CARD).unlink()
    move_in(draft, folder, warn=warn)


def move_in(
    draft: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    warn: Callable[[str], object] = warnings.warn,
) -> None:
    """Move a whole draft to `path`, as `drafting` does at its end.

    If that fails, what is left of it gets a name that no later save removes, which `warn` is told.
    """
    draft = Path(draft)
    try:
        for each in (*draft.rglob("*"), draft):
            disk.sync(each)
        _move(draft, Path(path).resolve())
    except OSError:
        with ignoring(OSError):
            draft = Path(shutil.move(draft, f"{draft}.kept-{uuid.uuid4().hex[:8]}"))
        if draft.exists():
            warn(f"the save to {path} has failed, and the files that are not there are in {draft}")
        raise
    disk.remove_tree(draft)


def _why_files_cannot_move(draft: Path) -> str | None:
    """Try what the move needs, before anything depends on it."""
    old, new = draft / "old", draft / "new"
    try:
        for each in (old, new):
            each.write_bytes(b"")
            disk.sync(each)
        new.replace(old)
        disk.sync(draft)
        old.unlink()
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
        ignored(error)
        return f"that disk cannot rename a file or sync a folder ({error.strerror})"
    return None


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
    if _STATE in names and len(names) > 1:
        (folder / _STATE).unlink(missing_ok=True)
        disk.sync(folder)
    for name in names:
        if (draft / name).is_dir():
            _move(draft / name, folder / name)
        elif name not in (*new, _STATE):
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
    if _STATE in names:
        disk.sync(folder)
        (draft / _STATE).replace(folder / _STATE)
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
