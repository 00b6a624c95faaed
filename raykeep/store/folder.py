"""Says where everything lies in a run folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.lineage import Change, Origin, Rollback, undone
from raykeep.store.states import Check, RunState
from raykeep.upgrades.documents import RUN
from raykeep.util import disk

WATCHDOG, DRIVER = "watchdog", "driver"
JOB = "the job"  # who died, where a supervisor knows no actor or rank
_MODEL_SETTINGS = (  # a recipe's or a script's, and verl's
    *("model", "actor_rollout_ref.model.path", "actor_rollout_ref.model.lora_adapter_path"),
    "critic.model.path",
)


def file_name(actor: str) -> str:
    """Encode any actor name as one path component."""
    return quote(actor, safe="").replace(".", "%2E")


def publisher_of(version: str) -> str:
    """Return the actor that published a version, as `file_name` spells it."""
    return version.partition(".")[0]


@dataclass(frozen=True)
class RunInfo:
    """`run.json`, which the holder of the lock writes. A launch is one start of the driver."""

    FORMAT: ClassVar = RUN

    launch: int
    state: RunState
    driver_pid: int
    steps: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    cause: str | None = None  # of that error, of a stop, or of the launch's death
    evidence: list[str] = field(default_factory=list)
    died: str | None = None  # "driver", or a process of the embedded Ray
    raykeep_run: bool = True
    check: Check | None = None  # of the state that this launch resumed
    id: str = ""
    first_step: int | None = None  # of this launch, once its loop has begun
    changes: list[Change] = field(default_factory=list)  # which have led to `config`
    rollbacks: list[Rollback] = field(default_factory=list)
    forked_from: Origin | None = None

    def going_on_from(self, earlier: "RunInfo") -> "RunInfo":
        """Take over what belongs to the run, and not to one launch."""
        names = "id", "steps", "config", "changes", "rollbacks", "forked_from"
        return replace(self, **{name: getattr(earlier, name) for name in names})

    def base_models(self) -> list[str]:
        """List the models that its settings say it starts from, the policy's first."""
        values = (self.config.get(key) for key in _MODEL_SETTINGS)
        return [each for each in values if isinstance(each, str)]

    def after_changes(self, count: int) -> "RunInfo":
        """Undo all but the first `count` changes. A mark says how many of them hold for it."""
        config = undone(self.config, self.changes[count:])
        return replace(self, config=config, changes=self.changes[:count])


@dataclass(frozen=True)
class Owner:
    """The launch that has resumed an actor, and its number of ranks then."""

    launch: int
    ranks: int = 0


@dataclass(frozen=True)
class LastSave:
    """An actor's newest checkpoint, and the error if a save has failed since."""

    step: int | None = None
    seconds: float | None = None
    error: str | None = None


class At:
    """An attribute that gives the path of that name, below its object's `path`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: Any, _: type) -> Path:
        path: Path = folder.path
        return path / self._name


@dataclass(frozen=True)
class History:
    """One actor's journal and checkpoints. Both are named by positions in the journal.

    A group's ranks have a journal each and share the checkpoints, at which their positions agree.
    """

    path: Path
    rank: int = 0

    last_save = At("last-save.json")
    saves = At("saves.json")

    @property
    def journal(self) -> Path:
        return self.path / (f"journal-{self.rank}" if self.rank else "journal")

    def ranks(self) -> list[int]:
        """Return the ranks that have a journal."""
        return [0, *sorted(int(p.name.partition("-")[2]) for p in self.path.glob("journal-*"))]

    def checkpoint(self, position: int) -> Path:
        return self.path / "checkpoints" / f"{position:012d}"

    def checkpoints(self) -> list[int]:
        return disk.numbers_in(self.path / "checkpoints")


@dataclass(frozen=True)
class ActorFolder:
    path: Path
    rank: int = 0

    owner = At("owner.json")  # names the launch that has taken up the real history

    @property
    def history(self) -> History:
        return History(self.path, self.rank)

    @property
    def rehearsal(self) -> History:
        """The calls that a resumed driver makes before `run.steps`, apart from the real ones."""
        return History(self.path / "rehearsal", self.rank)


@dataclass(frozen=True)
class WatchFolder:
    """What is known of one launch's processes."""

    path: Path

    waits = At("waits")
    forecast = At("forecast")
    driver_pulse = At("driver.pulse")  # which is there while the driver is in its loop

    def record(self, actor: str) -> Path:
        return self.path / f"{file_name(actor)}.json"

    def membership(self, group: str) -> Path:
        return self.path / "groups" / f"{file_name(group)}.json"

    def pulse(self, actor: str, worker_id: str) -> Path:
        return self.path / f"{file_name(actor)}.{worker_id[:12]}.pulse"

    def report(self, node_id: str) -> Path:
        return self.path / "nodes" / node_id / "report.json"

    def exit_report(self, node_id: str, worker_id: str) -> Path:
        return self.report(node_id).with_name(f"exit-{worker_id[:12]}.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    info = At("run.json")
    lock = At(".raykeep.lock")
    stop = At(".stop")

    # What a resume goes on from.
    mark = At("mark")
    snapshots = At("snapshots")
    actors = At("actors")
    versions = At("versions")
    fallback = At("fallback.json")  # a failed recovery's request to go back
    rollback = At("rollback.json")  # the user's, or the one for a divergence
    bad_nodes = At("bad-nodes.json")
    mirror = At("mirror.json")

    # What the run has produced and recorded.
    model = At("model")
    metrics = At("metrics.jsonl")
    samples = At("samples.jsonl")
    step_times = At("step-times.jsonl")
    memory_histories = At("memory")
    incidents = At("incidents")
    warnings = At("warnings")

    # The leases, and what is cleared with them.
    leases = At(".leases")
    retired = At(".leases/retired")  # versions that are about to be deleted
    payload_pool = At(".leases/payloads")  # links to the journals' large values, by checksum
    reserve = At(".leases/reserve")  # disk space that is held for the record of a full disk

    # What a supervisor writes.
    log = At("output.log")
    supervisor = At("supervisor")
    supervisor_lock = At("supervisor/lock")
    supervision = At("supervisor/state.json")
    heartbeat = At("supervisor/heartbeat.json")
    announcement = At("supervisor/run.json")
    signals = At("supervisor/signals.jsonl")
    step_count = At("supervisor/steps.json")  # of a guarded job, to compare its next start with
    memory_curves = At("supervisor/memory.jsonl")
    rounds = At("supervisor/rounds")  # of a job on several nodes
    later_trainings = At("trainings")  # of a launched command, each with a run folder

    def snapshot(self, step: int) -> Path:
        return self.snapshots / f"{step:012d}"

    def actor(self, name: str, rank: int = 0) -> ActorFolder:
        """`name` is that of a lone actor, or of a group."""
        return ActorFolder(self.actors / file_name(name), rank)

    def watch(self, launch: int) -> WatchFolder:
        return WatchFolder(self.path / "watch" / str(launch))

    def require_free_of_others(self) -> None:
        """Refuses a path that is neither a run folder nor fit to become one."""
        if self.path.exists() and not self.path.is_dir():
            raise RaykeepError(f"the run folder {self.path} is a file; choose another")
        names = os.listdir(self.path) if self.path.exists() else []
        if self.read_info() is None:
            ours = [self.lock.name, self.leases.name, self.stop.name, "lost+found"]
            # Another node of the job may be about to make the lock.
            is_new = self.supervisor.is_dir() and not any(self.supervisor.iterdir())
            if is_new or self.supervisor_lock.exists():
                ours += [p.name for p in (self.supervisor, self.log, self.incidents, self.warnings)]
                ours.append(self.later_trainings.name)
            if others := sorted(name for name in names if not name.startswith(tuple(ours))):
                raise RaykeepError(
                    f"{self.path} is not a raykeep run folder, and holds {others[0]}; "
                    "choose an empty or new folder"
                )

    def require_no_other_log(self) -> None:
        """Refuses a folder in which a supervisor would write over someone else's file."""
        for path in (self.log, self.supervision):
            if path.exists() and not self.supervisor_lock.exists():
                raise RaykeepError(f"{path} is not raykeep's; choose another folder")

    def make_private(self) -> None:
        """Journals hold pickles, so whoever can write here can run code."""
        if self.path.stat().st_uid == os.geteuid():
            self.path.chmod(0o700)

    def unwritable(self, error: OSError) -> RaykeepError:
        return RaykeepError(f"cannot write the run folder {self.path}: {error.strerror}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Raise an `OSError` of the block as this folder's being `unwritable`."""
        try:
            yield
        except OSError as error:
            raise self.unwritable(error) from error

    def not_a_run(self) -> RaykeepError:
        problem = "is not a raykeep run folder" if self.path.exists() else "does not exist"
        return RaykeepError(f"{self.path} {problem}")

    def in_use(self, pid: int | None) -> RaykeepError:
        who = f"process {pid}" if pid else "another process"
        return RaykeepError(
            f"{self.path} is in use by {who}; one run folder serves one job at a time"
        )

    def read_info(self) -> RunInfo | None:
        """Read `run.json`. None unless this is a run folder: someone else's does not count."""
        return documents.read_if_ours(RunInfo, self.info, "raykeep_run")
