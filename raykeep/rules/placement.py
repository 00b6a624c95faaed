"""Reads from a command and its environment whether it is one node's part of a larger job."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from raykeep.store.rounds import Place
from raykeep.util.log import ignoring

_LAUNCHER = re.compile(r"(?:.*/)?(?:torchrun|accelerate(?:-launch)?)|torch\.distributed\.\w+")
_NEEDS_NO_OTHER_LAUNCH = re.compile(
    r"(?:.*/)?(?:srun|mpirun|mpiexec|ssh|pdsh)|--standalone"
    r"|verl\.trainer\.main_\w+|openrlhf\.cli\.\w+_ray"
)
_COUNT, _NUMBER = r"nnodes|num[-_]machines|num[-_]nodes", r"node[-_]rank|machine[-_]rank"
_MOST_NODES = 4096
# The variables that count the nodes, each with those of which one must number this node.
_VARIABLES = {
    "PET_NNODES": ("PET_NODE_RANK", ""),
    "NNODES": ("NODE_RANK",),
    "WORLD_SIZE": ("NODE_RANK", "RANK"),
    "SLURM_STEP_NUM_TASKS": ("",),
}


def place_of(command: Sequence[str], environment: Mapping[str, str]) -> Place | None:
    """Return None for a job on one node, and for one command that starts all nodes, as on Ray."""
    words = " ".join(command).split()
    if any(map(_NEEDS_NO_OTHER_LAUNCH.fullmatch, words)):
        return None
    given = {**environment, **dict(word.partition("=")[::2] for word in words if "=" in word)}
    if "SLURM_PTY_PORT" in given:  # an interactive shell, in which one person types the command
        given.pop("SLURM_STEP_NUM_TASKS", None)
    count, number = _flags(words)
    if count is not None and count.replace(":", "").isdecimal():
        return _place(count, number)
    for name, numbers in _VARIABLES.items():
        found = next((given.get(each, "") for each in numbers if each in given or not each), None)
        if name in given and found is not None:
            return _place(given[name], number or found)
    is_a_further_node = number and number.isdecimal() and int(number) > 0
    return _place(f"2:{_MOST_NODES}", number) if is_a_further_node else None


def place_of_a_launcher(words: Sequence[str], environment: Mapping[str, str]) -> Place | None:
    """Return the place that a running process has been given, if it is a launcher."""
    of_torchrun = {name: value for name, value in environment.items() if name.startswith("PET_")}
    return place_of(words, of_torchrun) if any(map(_LAUNCHER.fullmatch, words[:4])) else None


def _flags(words: Sequence[str]) -> tuple[str | None, str | None]:
    """Return the count of nodes and this node's number, from the flags or accelerate's config."""
    text = " ".join(words)
    if config := re.search(r"accelerate.* --config[-_]file[ =](\S+)", text):
        with ignoring(OSError, ValueError):
            settings = re.findall(r"(?m)^(\w+): *['\"]?(\d+)", Path(config[1]).read_text())
            text += "".join(f" --{name} {value}" for name, value in settings)
    count, number = (re.search(rf" --(?:{each})[ =](\S+)", text) for each in (_COUNT, _NUMBER))
    if not (number or any(map(_LAUNCHER.fullmatch, words))):  # the flag is the trainer's own
        return None, None
    return count[1] if count else None, number[1] if number else None


def _place(count: str, number: str | None) -> Place | None:
    counts = re.fullmatch(r"(\d+)(?::(\d+))?", count)
    if counts is None or (most := int(counts[2] or counts[1])) < 2:
        return None
    return Place(int(counts[1]), most, int(number) if number and number.isdecimal() else None)
