"""Finds the newest checkpoint that another program finished writing. It unpickles nothing."""

import glob
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from raykeep.util.log import ignoring

_TEMPORARY = re.compile(
    r"^\.?tmp[-_.]|\.tmp\b|[-_.](?:te?mp|partial|part|incomplete|unfinished)$", re.I
)
_ARCHIVES = ".pt", ".pth", ".bin", ".ckpt", ".npz", ".zip"
_LONGEST_JSON = 64 << 20
_MOST_LOOKED_AT = 20
# A file that tells whose checkpoint it is, and the one that its writer leaves for last.
_WRITTEN_LAST = {"training_args.bin": "trainer_state.json", ".distcp": ".metadata"}


class Found(NamedTuple):
    time: float
    path: Path
    sizes: dict[Path, int]


def newest_finished(pattern: str) -> tuple[Found | None, list[str]]:
    """Return the newest finished match, and the newer ones passed over, each with the reason."""
    passed_over: list[str] = []
    return next(finished(pattern, passed_over), None), passed_over


def finished(pattern: str, passed_over: list[str]) -> Iterator[Found]:
    """Yield the finished matches, newest first. `passed_over` gets the others as they are met."""
    found = filter(None, map(_look_at, glob.glob(pattern, recursive=True)))
    newest = sorted(found, key=lambda each: (each.time, _numbers(each.path)))[::-1][
        :_MOST_LOOKED_AT
    ]
    for n, each in enumerate(newest):
        problem = _damage(each)
        if problem is None:
            older = next((old for old in newest[n + 1 :] if _damage(old) is None), None)
            problem = _shortfall(each, older) if older else None
        if problem is None:
            yield each
        else:
            passed_over.append(f"{each.path} ({problem})")


def name_of(path: Path, pattern: str) -> str:
    """Return what the wildcards stand for, which is the same on nodes with folders of their own."""
    fixed = re.split(r"\*\*/|\*+|\?|\[[^\]]*\]", str(Path(pattern)))
    match = re.fullmatch("(.*?)".join(map(re.escape, fixed)), str(path))
    return " ".join(match.groups()) if match else path.name


def step_of(path: Path) -> int | None:
    """Return the step at which it was written, if the Trainer's state or its name says."""
    with ignoring(OSError, ValueError, TypeError, KeyError):
        return int(json.loads((path / "trainer_state.json").read_bytes())["global_step"])
    named = re.search(r"(?i)(?:step|iter)[a-z]*[-_=]?([0-9]+)", path.name)
    named = named or re.fullmatch(r"(?i)(?!.*epoch)\D*([0-9]+)\D*", path.name)
    return int(named[1]) if named else None


def last_written(pattern: str) -> float:
    """Return when any match, finished or not, was last written to."""
    found = filter(None, map(_look_at, glob.glob(pattern, recursive=True)))
    return max((each.time for each in found), default=0.0)


def _look_at(name: str) -> Found | None:
    path = Path(name)
    if path.is_symlink():  # such as "last" or "best", which stands for another
        return None
    with ignoring(OSError):
        files = [p for p in path.rglob("*") if p.is_file()] if path.is_dir() else [path]
        stats = {each: each.stat() for each in files}
        latest = max((stat.st_mtime for stat in stats.values()), default=path.stat().st_mtime)
        return Found(latest, path, {each: stat.st_size for each, stat in stats.items()})
    return None


def _numbers(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", str(path))]


def _damage(found: Found) -> str | None:
    names = {path.name for path in found.sizes}
    if not any(found.sizes.values()):
        return "it is empty"
    if temporary := sorted(filter(_TEMPORARY.search, {found.path.name, *names})):
        return f"{temporary[0]} is temporary"
    for sign, last in _WRITTEN_LAST.items():
        if any(name.endswith(sign) for name in names) and last not in names:
            return f"it lacks {last}"
    for path, size in found.sizes.items():
        with ignoring(OSError, ValueError, TypeError, KeyError, AttributeError):
            if _is_whole(path, size):
                continue
        return f"{path.name} is cut short"
    return None


def _is_whole(path: Path, size: int) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LONGEST_JSON)))
            header.pop("__metadata__", None)
            data = max((each["data_offsets"][1] for each in header.values()), default=0)
            return bool(size >= 8 + length + data)
        if path.name.endswith(".index.json"):
            shards = json.load(file).get("weight_map", {}).values()
            return all((path.parent / shard).exists() for shard in set(shards))
        if path.suffix == ".json" and size < _LONGEST_JSON:
            json.JSONDecoder().raw_decode(file.read().decode("utf-8-sig").lstrip())
        elif file.read(4) == b"PK\3\4":  # as from torch.save
            return zipfile.is_zipfile(file)
    return size > 0 or path.suffix not in _ARCHIVES


def _shortfall(new: Found, old: Found) -> str | None:
    """Say how a checkpoint has less than the one before it, which a finished one would not."""
    if any(path.name in _WRITTEN_LAST.values() for path in new.sizes):
        return None
    if len(new.sizes) < len(old.sizes):
        return f"it has {len(new.sizes)} of the {len(old.sizes)} files that {old.path.name} has"
    if sum(new.sizes.values()) < 0.9 * sum(old.sizes.values()) - 64:
        return f"it is smaller than {old.path.name}"
    return None
