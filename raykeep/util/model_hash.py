"""Hashes every byte of a base model's files, so that a resume or a recovery notices an edit.

A large file's hash is remembered in the user's cache folder, under the file's inode, size and
times. One of those is the time of the last change, which the kernel sets and no program can put
back, so a restart reads nothing again and still notices an edit in place.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import psutil
import xxhash

from raykeep.errors import RaykeepError
from raykeep.util.log import ignoring

WEIGHTS_KEY, FILES_KEY = "model_hash", "model_files"  # beside a run's config
_DESCRIPTIONS = (
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
# They are not read beside a tokenizer.json, and the hub's cache may gain them at any time.
_VOCABULARIES = "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "merges.txt"
_LEAST_REMEMBERED = 16 << 20
_SETTLED_SECONDS = 2.0  # an edit within one tick of the file system's clock leaves the same times
_BLOCK = 1 << 20


def of_weights(paths: Iterable[Path]) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(map(file_hash, sorted(paths))).encode())


def of_descriptions(folder: Path, more: Iterable[Path] = ()) -> str:
    """Return the name and hash of each of the config's and the tokenizer's files, in one line."""
    names = _DESCRIPTIONS + (() if (folder / "tokenizer.json").exists() else _VOCABULARIES)
    paths = sorted({*(folder / name for name in names), *more})
    return ", ".join(f"{each.name} {file_hash(each)[:8]}" for each in paths if each.is_file())


def of_folder(name: str) -> dict[str, str]:
    """Return the settings for a model that another library loads. Empty unless it is a folder."""
    if not (folder := Path(name).expanduser()).is_dir():
        return {}
    weights = [*folder.glob("*.safetensors")] or [*folder.glob("pytorch_model*.bin")]
    more = *folder.glob("*.py"), *folder.glob("*processor_config.json")
    return {WEIGHTS_KEY: of_weights(weights), FILES_KEY: of_descriptions(folder, more)}


def require_unchanged(folder: object, then: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Keep an actor that recovers from reading another model than the run has had so far."""
    for key in now.keys() & then.keys():
        if now[key] != then[key]:
            raise RaykeepError(
                f"model: {folder} has changed since the job started: {key} was {then[key]} and is "
                f"now {now[key]}. Put it back, and resume"
            )


def file_hash(path: Path) -> str:
    try:
        return _remembered_or_read(path)
    except OSError as error:
        raise RaykeepError(f"model: {path} cannot be loaded: {error.strerror}") from error


def _remembered_or_read(path: Path) -> str:
    found = path.stat()
    is_settled = time.time() - found.st_ctime > _SETTLED_SECONDS
    with ExitStack() as stack:
        memo = None
        if found.st_size >= _LEAST_REMEMBERED and is_settled and not _is_in_memory(found):
            with ignoring(OSError, RuntimeError):  # there is no home to write to
                memo = stack.enter_context(_memo_path(path, found).open("a+b", buffering=0))
                fcntl.flock(memo, fcntl.LOCK_EX)  # so that one of a node's ranks reads for all
        if memo is None:
            return _read(path, found)
        with ignoring(OSError, ValueError, LookupError, TypeError):  # it is new, or cut short
            if (stored := json.loads(os.pread(memo.fileno(), 1 << 12, 0)))["version"] == 1:
                return str(stored["hash"])
        digest = _read(path, found)
        with ignoring(OSError):
            memo.truncate(0)
            memo.write(json.dumps({"version": 1, "hash": digest}).encode())
        return digest


def _read(path: Path, before: os.stat_result) -> str:
    digest, block = xxhash.xxh3_128(), memoryview(bytearray(_BLOCK))
    with path.open("rb", buffering=0) as file:
        if before.st_size >= _LEAST_REMEMBERED:
            with ignoring(OSError):  # a mapped write to a page that is dirty changes no time
                os.fdatasync(file.fileno())
        while size := file.readinto(block):
            digest.update(block[:size])
    if _stamp(path.stat()) != _stamp(before):
        raise RaykeepError(f"model: {path} changed while it was being read; try again")
    return digest.hexdigest()


def _stamp(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _memo_path(path: Path, found: os.stat_result) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raykeep", "hashes")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / xxhash.xxh3_128_hexdigest(ascii((str(path.resolve()), _stamp(found))).encode())


def _is_in_memory(found: os.stat_result) -> bool:
    """tmpfs does not date every mapped write, and is quick to read again."""
    for mount in psutil.disk_partitions(all=True):
        with ignoring(OSError):
            if mount.fstype == "tmpfs" and Path(mount.mountpoint).stat().st_dev == found.st_dev:
                return True
    return False
