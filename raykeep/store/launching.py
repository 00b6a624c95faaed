"""Stores what `raykeep launch` and the processes of its command tell each other."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from raykeep.store import documents
from raykeep.store.folder import At, RunFolder
from raykeep.store.states import Ending
from raykeep.upgrades.documents import TRAINING
from raykeep.util.log import ignoring

VARIABLE = "RAYKEEP_LAUNCH"
ACTORS, STEPS, CHECKPOINTS, RESTARTS = "Actors", "Steps", "Checkpoints", "Restarts"
STARTING, STEP, SAVE, VALIDATION = "its start", "a step", "a save", "a validation"
SAVED = "saved"  # the key of a series' last result, among a training's notes
OF_A_SCRIPT = "it calls raykeep.start"
_SITE = Path(__file__).parents[1] / "launch" / "site"
_COSTS = {
    ACTORS: "a death costs the interrupted call",
    STEPS: "a death costs a restart and the interrupted step",
    CHECKPOINTS: "a death costs a restart from the trainer's last checkpoint",
    RESTARTS: "a death starts the command again as it was given",
}


@dataclass(frozen=True)
class Launch:
    """One `raykeep launch`, as its command's processes find it in their environment."""

    path: str  # of the run folder, or of a further node's own folder below it
    id: str
    flags: list[str] = field(default_factory=list)  # to repeat on a cluster's head
    options: dict[str, Any] = field(default_factory=dict)  # of `raykeep.start`, as given
    supervisor: str = ""  # its folder: the run folder, or one below for a submitted job
    attempt: int = 0
    scratch: str | None = None  # where a drill or doctor has the trainer write
    is_doctors: bool = False
    has_own_grace: bool = False  # the user gave --grace
    # Of a job that is launched once on each node. It is the launcher's node rank if the command
    # gives one. Otherwise global rank 0 may be on any node.
    node: int = 0
    shared: str = ""  # the run folder, if `path` is below it

    @classmethod
    def of_this_process(cls) -> "Launch | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def environment(self) -> dict[str, str]:
        """Return the variables under which a command's Python processes get the hook."""
        paths = filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])
        return {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(paths),
            # So that a restart goes through its sets, and what it makes of them, in the same order.
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
        }

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def shared_folder(self) -> RunFolder:
        """The run folder that every node was given. Other nodes see it only on shared storage."""
        return RunFolder(Path(self.shared or self.path))

    @property
    def supervisors_folder(self) -> RunFolder:
        return RunFolder(Path(self.supervisor or self.path))

    @property
    def files(self) -> "Files":
        return Files(self.folder.supervisor)

    @property
    def own_files(self) -> "Files":
        """Those of this supervisor's attempt."""
        return Files(self.supervisors_folder.supervisor)


@dataclass(frozen=True)
class Files:
    path: Path

    level = At("level.json")
    trainings = At("trainings")
    jobs = At("jobs")  # a supervisor's folder for each job that was submitted to a Ray cluster
    nodes = At("nodes")  # a folder for each further node of a job that is launched on several
    first_draws = At("first-draws")  # what each training's first start chose by chance or clock
    submission = At("submission.json")
    hooks = At("hooks.log")  # each Python that imports a trainer, lacks raykeep, or exits
    ending = At("ending.json")  # why a driver has ended the attempt


@dataclass(frozen=True)
class Level:
    name: str
    reason: str
    launch: str
    problems: list[list[str]] = field(default_factory=list)  # for doctor: a grade and a text each

    def __str__(self) -> str:
        return f"level {self.name}, so {_COSTS.get(self.name, 'it is kept')}: {self.reason}"


@dataclass(frozen=True)
class TrainingRecord:
    """One of the trainings that a command runs. Its driver is the only writer."""

    FORMAT: ClassVar = TRAINING

    number: int
    id: str
    key: str = ""  # a hash of its settings, by which a later start of the command finds it
    level: str = ""
    # Who has it:
    launch: str = ""
    supervisor: str = ""
    attempt: int = 0
    pid: int = 0
    is_finished: bool = False
    has_ranks: bool = False  # `pid` is a rank, and no driver
    # At the levels Steps and Checkpoints:
    config: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    steps: int | None = None
    checkpoint: str | None = None  # the last finished one that it has written
    saved: int = 0  # the step that a restart would go on after
    saved_at: float = 0.0
    doing: str | None = None  # None if its steps cannot be followed
    longest: dict[str, float] = field(default_factory=dict)  # the seconds of each `doing`
    notes_of_trainer: dict[str, Any] = field(default_factory=dict)

    @property
    def counts_its_steps(self) -> bool:
        """Whether this record has them, as no run folder's mark does."""
        return self.level in (STEPS, CHECKPOINTS)

    def folder_below(self, first: RunFolder) -> RunFolder:
        return first if self.number == 1 else RunFolder(first.later_trainings / str(self.number))

    def states_below(self, launch: Launch) -> Path:
        """Return the folder of its durable states at the level Steps, which nodes may share."""
        return self.folder_below(launch.shared_folder).path / "states"

    def is_of(self, launch: Launch) -> bool:
        """Say whether it belongs to that attempt."""
        mine = self.launch, self.supervisor, self.attempt
        return mine == (launch.id, launch.supervisor, launch.attempt)


@dataclass(frozen=True)
class Submission:
    """The command's last job on a Ray cluster, where it has a supervisor of its own."""

    job_id: str
    name: str  # of that supervisor's folder


def write_level(
    launch: Launch, name: str, reason: str, problems: list[list[str]] | None = None
) -> None:
    launch.files.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    documents.write(launch.files.level, Level(name, reason, launch.id, problems or []))


def read_level(folder: RunFolder) -> Level | None:
    return documents.read_if_sound(Level, Files(folder.supervisor).level, OSError)


def read_trainings(folder: RunFolder) -> list[TrainingRecord]:
    paths = Files(folder.supervisor).trainings.glob("[0-9]*.json")
    found = (documents.read(TrainingRecord, path) for path in paths)
    return sorted(filter(None, found), key=lambda each: each.number)


def write_training(folder: RunFolder, record: TrainingRecord, *, durable: bool = True) -> None:
    path = Files(folder.supervisor).trainings / f"{record.number}.json"
    documents.write(path, record, durable=durable)


def read_submission(folder: RunFolder) -> Submission | None:
    return documents.read_if_sound(Submission, Files(folder.supervisor).submission, OSError)


def submitted_jobs(folder: RunFolder) -> list[RunFolder]:
    """Return the folders of the supervisors on a cluster's head, the latest last."""
    return [RunFolder(path) for path in sorted(Files(folder.supervisor).jobs.glob("*"))]


def note_a_hook(launch: Launch, kind: str, text: str) -> None:
    with ignoring(OSError), launch.own_files.hooks.open("a") as file:
        print(kind, os.getpid(), text, file=file)


def read_hooks(launch: Launch, kind: str, since: str | None = None) -> dict[int, str]:
    """Return, by process, what it "begins" to import, "imports", "lacks" or "exits" after.

    With `since`, only the lines after the last of that kind count.
    """
    with ignoring(OSError, ValueError):
        lines = launch.own_files.hooks.read_text(errors="replace").splitlines()
        if since is not None:
            found = [at for at, line in enumerate(lines) if line.startswith(f"{since} ")]
            lines = lines[found[-1] :] if found else []
        rows = (line.split(" ", 2) for line in lines if line.startswith(f"{kind} "))
        return {int(pid): text for _, pid, text in rows}
    return {}


def write_ending(launch: Launch, ending: Ending) -> None:
    with ignoring(OSError):
        documents.write(launch.own_files.ending, ending, durable=False)


def read_ending(launch: Launch) -> Ending | None:
    return documents.read_if_sound(Ending, launch.own_files.ending, OSError)
