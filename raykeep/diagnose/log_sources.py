"""Reads whose a line of a log is, and which rank or actor it proves to be meant."""

import re

from raykeep.diagnose.log_lines import Line

# A local rank, a Slurm task, a spawned process's index and a worker's number are no proof of one.
_RANK_IN_PREFIX = re.compile(r"(?<![a-z_])rank[ :=]*(\d{1,9})\b|\[\d+,(\d{1,9})\]<std", re.I)
_RANK_IN_TEXT = re.compile(r"^(?:[\w.]+: )?Rank (\d{1,9})[,:] |noticed that process rank (\d{1,9})")
_PROCESS = re.compile(
    r"pid=\d+|\[(?:rank|default)[ :]*\d+\]|\[\d+,\d+\]<|\b[DT]P\d+\b|^\s*\d+: ", re.IGNORECASE
)
_ACTOR_IN_PREFIX = re.compile(r"\((\w[\w./-]*)(?: \w+=?\d+)* pid=\d+")
_ACTOR_IN_TEXT = re.compile(r"class_name: (?:\S+\.)?(\w+)|\bname=(?:\S*[:.])?(\w+)\.(\w+), pid=")


def process_of(line: Line) -> str | None:
    """Return what tells the process that printed it from the others, if its prefix has that."""
    return " ".join(_PROCESS.findall(line.prefix)) or None


def rank_of(line: Line) -> int | None:
    match = _RANK_IN_PREFIX.search(line.prefix) or _RANK_IN_TEXT.search(line.text[:300])
    return int(match[match.lastindex or 0]) if match else None


def printing_actor(line: Line) -> str | None:
    return match[1] if (match := _ACTOR_IN_PREFIX.search(line.prefix)) else None


def dead_actor(text: str) -> tuple[str | None, str | None]:
    """Return the class and the method that one of Ray's messages about a death names."""
    if (match := _ACTOR_IN_TEXT.search(text)) is None:
        return None, None
    # Ray names an actor by its creation task, whatever it was running.
    return match[1] or match[2], None if match[3] == "__init__" else match[3]
