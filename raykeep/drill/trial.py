"""Runs the job once under a supervisor, in a folder of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from raykeep.drill.folder import Pause, Permission, TrialFolder
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.status import read_current_status
from raykeep.supervisor import descendants
from raykeep.util import disk
from raykeep.util.log import ignoring

T = TypeVar("T")
_ORPHAN_SECONDS = 5.0
_LEADING_TO_A_CLUSTER = "RAY_ADDRESS", "RAY_TMPDIR"


class Stuck(Exception):
    """The job did not do what was waited for."""


class Ended(Stuck):
    pass


@dataclass(frozen=True)
class DrillJob:
    words: Sequence[str]  # a config and its overrides, verl's overrides, or a command
    kind: Literal["config", "verl", "command"]

    def command(self, folder: TrialFolder, restarts: int) -> list[str]:
        ours, budget = [sys.executable, "-m", "raykeep"], f"--restarts={restarts}"
        if self.kind == "verl":
            return [*ours, "verl", f"--dir={folder.run.path}", budget, *self.words]
        if self.kind == "config":
            return [
                *ours,
                "run",
                *self.words,
                f"run_dir={json.dumps(str(folder.run.path))}",
                budget,
            ]
        return [*ours, "launch", "--dir", str(folder.supervised.path), budget, "--", *self.words]


class Trial:
    """One run of the job. This process must adopt orphans, so that the job's stay below it."""

    process: subprocess.Popen[bytes]

    def __init__(self, job: DrillJob, path: Path) -> None:
        self._job = job
        self.folder = TrialFolder(path)
        self._others = descendants.living()
        path.mkdir(mode=0o700)
        self.scratch = Path(tempfile.mkdtemp(prefix="rk"))  # short, as Ray puts sockets in it

    def start(self, restarts: int = 1_000_000) -> None:
        # A cluster of its own, since only processes that were started here may be harmed.
        environment = {
            k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "RAY_TMPDIR")
        }
        environment |= self.folder.environment() | {"TMPDIR": str(self.scratch)}
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{self.folder.path.parent}/inductor")
        with self.folder.output.open("ab") as output:
            self.process = subprocess.Popen(
                self._job.command(self.folder, restarts),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: descendants.end_with_parent(signal.SIGKILL),
            )

    def allow(self, step: float) -> None:
        """Let the driver begin every step up to this one."""
        documents.write(self.folder.permission, Permission(step), durable=False)

    def paused_at(self, step: int) -> Pause | None:
        """Return the pause of a living driver that waits before that step, or after the last."""
        pause = documents.read(Pause, self.folder.pause)
        return pause if pause is not None and pause.step >= step and self.owns(pause.pid) else None

    def present(self) -> dict[str, Any]:
        with ignoring(RaykeepError, OSError):
            return read_current_status(self.folder.run)
        return {"state": None, "step": 0, "actors": []}

    def owns(self, pid: int | None) -> bool:
        return pid in descendants.living(but=self._others)

    def until(self, condition: Callable[[], T | None], what: str, timeout: float) -> T:
        deadline, pause = time.monotonic() + timeout, 0.002
        while not (value := condition()):
            if self.process.poll() is not None:
                raise Ended(f"the job ended with exit status {self.process.returncode}")
            if time.monotonic() > deadline:
                raise Stuck(f"the job is stuck: waited {timeout:.0f} s for {what}")
            time.sleep(pause := min(1.3 * pause, 0.05))
        return value

    def last_words(self) -> str:
        lines = self.folder.output.read_bytes()[-4000:].decode(errors="replace").splitlines()
        return "\n".join(f"  {line}" for line in lines[-12:])

    def orphans(self) -> list[int]:
        deadline = time.monotonic() + _ORPHAN_SECONDS
        while (left := descendants.living(but=self._others)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    def close(self, *, keep_rays_logs: bool) -> None:
        descendants.kill_all(but=self._others)
        for logs in self.scratch.glob("ray/session_2*/logs") if keep_rays_logs else ():
            with ignoring(OSError):
                shutil.copytree(logs, self.folder.path / "ray" / logs.parent.name)
        disk.remove_tree(self.scratch)
