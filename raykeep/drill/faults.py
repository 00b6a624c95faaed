"""Injects one fault into a job, and says what its incidents should then be."""

import math
import os
import resource
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raykeep.drill import tier_faults
from raykeep.drill.folder import Pause
from raykeep.drill.schedule import GOING_BACK, OF_THE_TIER, Fault
from raykeep.drill.trial import Trial
from raykeep.probe.processes import send
from raykeep.store import journal, snapshots
from raykeep.store.folder import DRIVER, History
from raykeep.util.log import ignoring

_SIGNALS = {
    "segfault": (signal.SIGSEGV, "crash"),
    "hang": (signal.SIGSTOP, "hang"),
}
_FULL_AT = 512  # bytes; a file that is rewritten in place, as a pulse is, still can be


class NotPossible(Exception):
    pass


@dataclass
class Injection:
    """A fault that was injected: its true cause, and the incidents that it should give."""

    cause: str = "killed"
    names: set[str] = field(default_factory=set)
    least: int = 1  # incidents
    most: int = 1
    victims: list[int] = field(default_factory=list)  # processes that must be replaced
    undo: ExitStack = field(default_factory=ExitStack)


class FaultInjector:
    def __init__(self, trial: Trial, timeout: float) -> None:
        self._trial = trial
        self._timeout = timeout
        self.damaged: list[Path] = []

    def aimed(self, fault: Fault) -> Fault:
        """Turn a fault of the fast tier on an actor that has a copy there now, if any has."""
        if fault.kind not in OF_THE_TIER:
            return fault
        actors = tier_faults.actors_with_a_copy(self._trial)
        if not actors or fault.targets[0] in actors:
            return fault
        return replace(fault, targets=[actors[fault.step % len(actors)]])

    def inject(self, fault: Fault, pause: Pause, delay: float, until: float) -> Injection:
        """Inject the fault, and let the paused driver go on as far as the step `until`."""
        trial, kind = self._trial, fault.kind
        actors = {each["name"]: each for each in trial.present()["actors"]}
        pids = {name: each["pid"] for name, each in actors.items()} | {DRIVER: pause.pid}
        for name in fault.targets:
            if not trial.owns(pids.get(name)):
                raise NotPossible(f"{name} is not there yet, or was not started by the drill")
        if kind == "node" and pause.raylet is None:
            raise NotPossible("the script starts Ray itself")
        if kind == "damaged_checkpoint":
            self._damage(trial.folder.run.actor(actors[fault.targets[0]]["role"]).history)
        elif kind in OF_THE_TIER:
            self._spoil_the_tier(kind, fault.targets[0])
        elif kind in GOING_BACK:
            self._spoil_the_recovery(kind, actors.get(fault.targets[0], {}))
        else:
            trial.allow(until)
            time.sleep(delay)
        roles = {actors[name]["role"] for name in fault.targets if name in actors}
        injection = Injection(
            names={*fault.targets}, victims=[pids[name] for name in fault.targets]
        )
        if kind == "hangup":
            trial.process.send_signal(signal.SIGHUP)
            return Injection("none", least=0, most=0)
        if kind == "node":
            assert pause.raylet is not None
            send(signal.SIGKILL, pause.raylet, *(each["pid"] for each in actors.values()))
            return Injection("node_lost", {"raylet"}, victims=[pause.pid])
        if kind == "disk_full":
            return _fill_the_disk(injection.names, injection.victims[0])
        number, injection.cause = _SIGNALS.get(kind, (signal.SIGKILL, "killed"))
        send(number, *injection.victims[: 1 if kind == "in_recovery" else None])
        trial.allow(until)
        if kind == "in_recovery":
            injection.victims[1] = self._second_victim(fault, pids)
            send(signal.SIGKILL, *injection.victims[1:])
        # The ranks of a group that die together are one incident.
        injection.least, injection.most = max(len(roles), 1), len(injection.victims)
        injection.least += kind == "in_recovery" and len(injection.names) == 1
        return injection

    def _second_victim(self, fault: Fault, before: dict[str, Any]) -> int:
        """Return the second target's pid, once the first and its group have new processes."""
        first, second = fault.targets

        def victim() -> int | None:
            now = {each["name"]: each for each in self._trial.present()["actors"]}
            if not {first, second} <= now.keys():
                return None
            new = [first, second] if now[first]["role"] == now[second]["role"] else [first]
            return now[second]["pid"] if all(now[n]["pid"] != before[n] for n in new) else None

        return self._trial.until(victim, f"a new process of {first}", self._timeout)

    def _spoil_the_tier(self, kind: str, actor: str) -> None:
        trial = self._trial
        if actor not in tier_faults.actors_with_a_copy(trial):
            raise NotPossible("no actor has a copy in the fast tier, which is only for slow calls")
        if not (
            tier_faults.lose(trial) if kind == "lost_tier" else tier_faults.damage(trial, actor)
        ):
            raise NotPossible("its copy in the fast tier has just gone")

    def _spoil_the_recovery(self, kind: str, actor: dict[str, Any]) -> None:
        """Leave no way on but back to a snapshot, if there is a sound one."""
        folder, run = self._trial.folder, self._trial.folder.run
        snapshot = snapshots.newest_before(run, math.inf)
        positions = snapshot.positions.items() if snapshot else ()
        needed = {run.actor(name).history.checkpoint(at) for name, at in positions}
        if snapshot is None or not needed.isdisjoint(self.damaged):
            raise NotPossible("the job has no sound snapshot")
        if kind == "divergence":
            folder.divergence(actor["name"]).touch()
        elif kind == "damaged_mark":
            _flip_a_bit(run.mark)
        else:
            log = run.actor(actor["role"], actor["rank"] or 0).history.journal
            if not journal.segments(log):
                raise NotPossible("it is a server, which has no journal")
            if not any(journal.read_segment(log, newest := journal.segments(log)[-1])):
                raise NotPossible("it has made no call since its checkpoint")
            _flip_a_bit(journal.segment_path(log, newest))

    def _damage(self, history: History) -> None:
        """Changes a byte of the newest checkpoint, if there is another way back."""
        positions = history.checkpoints()
        has_another = len(positions) > 1 or journal.segments(history.journal)[:1] == [0]
        earlier = any(path.exists() and history.path in path.parents for path in self.damaged)
        if not positions or not has_another or earlier:
            raise NotPossible("it has only one sound checkpoint")
        try:
            folder = history.checkpoint(positions[-1])
            shard = max(folder.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
            # On a copy, since the file may be linked into other checkpoints.
            shutil.copyfile(shard, copy := self._trial.folder.path / "damaged")
            _flip_a_bit(copy)
            copy.replace(shard)
        except (OSError, ValueError) as error:
            raise NotPossible(f"its checkpoint could not be changed: {error}") from error
        self.damaged.append(folder)


def _flip_a_bit(path: Path) -> None:
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 0x10]))


def _fill_the_disk(names: set[str], pid: int) -> Injection:
    """Make one process's writes fail as on a full disk. It may outlast that, or die of it."""

    def lift(limits: tuple[int, int]) -> None:
        with ignoring(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

    injection = Injection("disk_full", names, least=0)
    with ignoring(ProcessLookupError):
        injection.undo.callback(lift, before := resource.prlimit(pid, resource.RLIMIT_FSIZE))
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (_FULL_AT, before[1]))
    return injection
