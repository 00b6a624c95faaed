"""Defines what a supervisor is to run, and how."""

from collections.abc import Sequence
from dataclasses import dataclass

from raykeep.store.folder import RunFolder


@dataclass(frozen=True)
class ResumeConfig:
    pattern: str  # a glob that matches the command's checkpoints
    arguments: Sequence[str]  # in which {} stands for one


@dataclass(frozen=True)
class SupervisorConfig:
    folder: RunFolder
    command: Sequence[str]
    grace: float
    restarts: int
    trace: bool
    guard: bool  # otherwise the command is raykeep's own driver
    stdin: bytes | None = None
    resume: ResumeConfig | None = None
    notes: Sequence[str] = ()  # said first
