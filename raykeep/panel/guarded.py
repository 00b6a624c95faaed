"""Computes what the panel shows of a folder of `guard`'s, which has processes and no actors."""

import heapq
import shlex
from collections import Counter
from typing import Any

from raykeep.panel.files import Rows
from raykeep.panel.memory import chart_of
from raykeep.redaction.hiding import redact
from raykeep.store import fast_tier
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Level
from raykeep.store.memory_history import MIB, MemoryHistory, Row, thinned
from raykeep.store.states import RunState
from raykeep.store.status import of_its_nodes
from raykeep.store.supervision import Heartbeat, Progress, read_heartbeat
from raykeep.util.log import ignoring

_LARGEST = 64  # processes, of each row


class GuardedJob:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.rows = Rows(folder.memory_curves, "attempt")
        self.heartbeat: Heartbeat | None = None
        self._history: list[Row] = []
        self._names: dict[str, str] = {}  # by pid

    def summary(self, status: dict[str, Any]) -> dict[str, Any]:
        """Return the figures that differ from those of a run."""
        self.heartbeat = beat = read_heartbeat(self._folder)
        supervisor, state = status["supervisor"], status["state"]
        progress, running = (beat and beat.progress) or Progress(), state == RunState.RUNNING
        step, steps, pace = status["step"], progress.steps, progress.step_seconds
        processes = supervisor["processes"]
        names = _distinct({str(each["pid"]): each["name"] for each in processes}).values()
        return {
            "guard": {
                "command": shlex.join(supervisor["command"]),
                "exit_status": supervisor["exit_status"],
                "restarts": supervisor["restarts"],
                "log": supervisor["log"],
                "level": status["level"] and str(Level(**status["level"], launch="")),
                "nodes": [
                    {key: each[key] for key in ("node", "host", "state", "log")}
                    for each in of_its_nodes(self._folder)
                ],
                "output_at": progress.output_at,
                "processes": [p | {"name": n} for p, n in zip(processes, names, strict=False)],
            },
            "steps": steps if steps and steps >= step else None,
            "step_seconds": pace,
            "seconds_left": pace * (steps - step) if running and pace and steps else None,
            "last_step_at": progress.step_at,
            "longest_step": progress.longest_gap,
            "alive_at": beat and beat.time,
            "phase": None,
            "nodes": [_node(beat, supervisor["fast_tier"])] if beat else [],
        }

    def chart(self, wanted: str | None) -> dict[str, Any] | None:
        """Return the curves of the largest processes and the `wanted` one. None wants all."""
        for stored in self.rows.new():
            for each in stored:
                with ignoring(LookupError, TypeError, AttributeError):  # a damaged line
                    self._history.append(self._row(each))
            self._history = thinned(self._history)
        if self.heartbeat is None or not self._history:
            return None
        history = MemoryHistory(
            self.heartbeat.host, self.heartbeat.memory_limit, None, self._history
        )
        return chart_of(history, None, wanted)

    def _row(self, stored: dict[str, Any]) -> Row:
        sizes, known = stored["memory"], self._names | redact(stored["names"])
        self._names = {pid: known.get(pid, f"process {pid}") for pid in sizes}
        largest = heapq.nlargest(_LARGEST, sizes, key=sizes.get)
        names = _distinct({pid: self._names[pid] for pid in largest})
        by_name = {name: sizes[pid] // MIB for pid, name in names.items() if sizes[pid]}
        return float(stored["time"]), stored["node"] // MIB, by_name


def _distinct(names: dict[str, str]) -> dict[str, str]:
    """Add the pid to a name that several processes have."""
    counts = Counter(names.values())
    return {pid: name if counts[name] == 1 else f"{name} ({pid})" for pid, name in names.items()}


def _node(beat: Heartbeat, tier: dict[str, Any] | None) -> dict[str, Any]:
    used, limit = beat.memory_used, beat.memory_limit
    memory: dict[str, Any] = {
        "used": used,
        "limit": limit,
        "room": limit - used,
        "ray_threshold": None,
    }
    memory["fast_tier"] = tier and tier | {"text": fast_tier.describe(tier)}
    return {"host": beat.host, "time": beat.time, "growth": {}, "limit_step": None, **memory}
