"""Stores what `raykeep drill` and the job under it tell each other, in a trial's folder."""

from dataclasses import dataclass, field
from pathlib import Path

from raykeep.store.folder import At, RunFolder, file_name
from raykeep.util import plugin

VARIABLE = "RAYKEEP_DRILL"
Fingerprints = dict[str, str | None]  # a hash of each attribute; None for one that cannot be read


def differing(one: Fingerprints, other: Fingerprints) -> list[str]:
    pairs = ((name, one.get(name, ""), other.get(name, "")) for name in one | other)
    return [name for name, a, b in pairs if a != b and None not in (a, b)]


@dataclass(frozen=True)
class Permission:
    step: float  # the last that the driver may begin


@dataclass(frozen=True)
class Pause:
    """The driver waits before this step."""

    step: float
    pid: int
    raylet: int | None  # of an embedded cluster


@dataclass(frozen=True)
class FinalState:
    actors: dict[str, Fingerprints]  # the driver's kept objects are among them


@dataclass(frozen=True)
class Changes:
    """What an actor's calls changed though it is transient or they are read-only, by method."""

    actor: str
    in_readonly: dict[str, str] = field(default_factory=dict)  # kept attributes
    transient: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    permission = At("leave.json")  # how far the driver may go; only a trial with faults has it
    pause = At("halt.json")
    final_state = At("endstate.json")
    output = At("output.log")

    def environment(self) -> dict[str, str]:
        """Return the variables under which a job calls the modules `in_*.py` for this trial."""
        return {plugin.VARIABLE: __package__, VARIABLE: str(self.path)}

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path / "run")

    @property
    def supervised(self) -> RunFolder:
        """That of a command's supervisor."""
        return RunFolder(self.path / "guard")

    def divergence(self, actor: str) -> Path:
        """If it exists, that actor's next recovery gets a tensor wrong and then deletes it."""
        return self.path / f"{file_name(actor)}.diverge"

    def changes(self, actor: str) -> Path:
        return self.path / f"changes-{file_name(actor)}.json"

    def all_changes(self) -> list[Path]:
        return sorted(self.path.glob("changes-*.json"))
