"""Recognises the messages of a shell, a launcher or Python that cannot find or run a program."""

import re

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # a shell's exit statuses, which `env` and launchers copy

_OF_A_SHELL = re.compile(
    r"^(?:\S+: (?:line \d+: |\d+: )|(?:\S*/|-)?(?:bash|sh|dash|zsh|env|nohup|timeout|xargs):)"
    r"(?!\s*(?:cd|source|\.): ).*(?:not found|No such file or directory|Permission denied"
    r"|cannot execute|bad interpreter|Is a directory|Exec format error)"
    r"|: error while loading shared libraries: "
)
# These leave with a status of their own.
_OF_A_LAUNCHER = re.compile(
    r"(?:python|\bsh|dash)[\d.]*: (?:can't open file |No module named "
    r"|Error while finding module spec|can't find '__main__' module|\d+: (?:cannot|Can't) open )"
    r"|error: (?:execve\(\): |Failed to spawn: )"
)


def tells_of_one(text: str) -> bool:
    return bool(_OF_A_SHELL.search(text)) or is_a_launchers(text)


def may_be_tolerated(message: str, output: bytes) -> bool:
    """Say whether a script has done other work, so that it may do without a shell's command."""
    lines = output.decode(errors="replace").splitlines()
    return not is_a_launchers(message) and any(e.strip() and not tells_of_one(e) for e in lines)


def is_a_launchers(text: str) -> bool:
    return bool(_OF_A_LAUNCHER.search(text))
