"""Computes what the page and the gauges show of a run. A refresh reads only what changed."""

import heapq
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raykeep.diagnose.causes import Verdict
from raykeep.history.postmortem import with_cause
from raykeep.panel.files import Documents
from raykeep.panel.guarded import GuardedJob
from raykeep.panel.memory import Histories, nodes_of
from raykeep.panel.steps import Curves, Span, Times, union, useful_share
from raykeep.panel.trainings import Trainings
from raykeep.redaction.hiding import redact
from raykeep.store import documents, snapshots
from raykeep.store.folder import WATCHDOG, History, RunFolder, RunInfo
from raykeep.store.incidents import Incident
from raykeep.store.lineage import Change, Rollback
from raykeep.store.mark import mark_to_show
from raykeep.store.memory_history import MIB
from raykeep.store.pulse import read_pulse
from raykeep.store.states import ActorState, IncidentOutcome, RunState
from raykeep.store.status import count_restarts, count_steps_lost, read_current_status
from raykeep.store.timings import read_saves
from raykeep.store.warnings import RunWarning

_SAVES, _WARNINGS, _TEXT = 200, 20, 4000
_OF_AN_INCIDENT = (
    *("actor", "time", "step", "doing", "cause", "summary", "evidence", "advice", "peers"),
    *("outcome", "done", "seconds_lost", "closed_at", "stderr", "stacks", "check", "steps_lost"),
)


@dataclass(frozen=True)
class ViewOptions:
    """What one viewer has chosen."""

    metric: str = ""
    host: str = ""
    actor: str = ""
    seen: str = ""  # the `seen` of its last answer, so that it gets only newer incidents


class Figures:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._begin()

    def _begin(self) -> None:
        self._epoch = uuid.uuid4().hex[:8]
        self._curves, self._times = Curves(self.folder), Times(self.folder)
        self._histories, self._guarded = Histories(self.folder), GuardedJob(self.folder)
        self._trainings = Trainings(self.folder)
        self._run_id = ""
        self._incidents = Documents(partial(documents.read, Incident))
        self._warnings = Documents(partial(documents.read, RunWarning))
        self._saves = Documents(read_saves)
        self._revisions, self._saves_revision = (-1, -1), -1
        self._config: dict[str, Any] = {}
        self._launch = self._steps_lost = self._rollbacks = self._changes = 0
        self._snapshots: tuple[object, list[dict[str, Any]]] = None, []
        self._checkpoints: list[dict[str, Any]] = []

    def summary(self) -> dict[str, Any]:
        """Return the run's present state, and its totals."""
        folder, now = self.folder, time.time()
        status, mark = with_cause(folder, read_current_status(folder)), mark_to_show(folder)
        end = mark.metrics_bytes if mark else 0
        self._catch_up_with_incidents()
        lost_steps = sum(each.steps_lost for each in self._warnings.values())
        has_gone_back = end < self._curves.rows.offset or lost_steps != self._steps_lost
        has_gone_back |= len(status["rollbacks"]) != self._rollbacks
        info = folder.read_info()
        if has_gone_back or self._is_another_run(info):
            self._begin()
        self._run_id = info.id if info else ""
        self._steps_lost, self._rollbacks = lost_steps, len(status["rollbacks"])
        has_changed = (status["launch"], len(status["changes"])) != (self._launch, self._changes)
        if has_changed and info:
            self._changes = len(info.changes)
            self._launch, self._config = info.launch, redact(info.config)
        self._curves.catch_up(end)
        self._times.catch_up()
        self._catch_up_with_incidents()
        self._catch_up_with_saves({each["role"] for each in status["actors"]})
        running, pace = status["state"] == RunState.RUNNING, self._times.pace()
        hosts = {node["node_id"]: node["host"] for node in status["nodes"]}
        nodes = nodes_of(folder, status)
        for actor in status["actors"]:
            actor |= {
                "restarts": self._restarts[actor["name"]],
                "host": hosts.get(actor["node_id"]),
            }
            actor["error"] = redact((actor.pop("checkpoint") or {}).get("error"))
        ending = None
        if status["cause"] not in (None, "none"):
            verdict = Verdict(status["cause"], status["evidence"])
            ending = {"cause": verdict.cause, "summary": verdict.summary, "advice": verdict.advice}
        steps_left = (status["steps"] or 0) - status["step"]
        lost = self._lost + [(began, now) for began in self._open if running]
        working = dict(self._times.launches)
        if running and steps_left > 0 and self._launch in working:
            working[self._launch] = working[self._launch][0], now
        held = max((each.held_seconds for each in self._saves.values()), default=0.0)
        summary = {
            **{key: status[key] for key in ("state", "step", "steps", "actors")},
            **redact({key: status[key] for key in ("error", "evidence", "waiting")}),
            "path": str(folder.path),
            "now": now,
            "ending": ending,
            "recovering": running and bool(self._open),
            "step_seconds": pace,
            "seconds_left": pace * steps_left if running and pace is not None else None,
            "useful_share": useful_share(working.values(), lost, held) if working else None,
            "seconds_lost": sum(ended - began for began, ended in union(lost)),
            "seconds_held": held,
            "causes": self._causes,
            "steps_lost": count_steps_lost(self._incidents.values(), self._warnings.values()),
            "values": redact(_shortened(status["summary"] | self._curves.latest)),
            "nodes": nodes,
            "checkpoints": self._checkpoints,
            "saves": sum(each.count for each in self._saves.values()),
            **redact({key: status[key] for key in ("divergence", "mirror")}),
            "course": self._course(status),
            "guard": None,
            "training": None,
            **self._signs_of_life(status, info),
        }
        if not status["launch"] and status["supervisor"] and status["supervisor"]["guard"]:
            summary |= redact(self._guarded.summary(status))
        if status["training"]:
            summary |= self._trainings.summary(status, self._incidents.values())
            summary["values"] = redact(_shortened(self._trainings.curves.latest))
        return summary

    def _is_another_run(self, info: RunInfo | None) -> bool:
        """Say whether the folder's place has been taken, even by a copy of the same run."""
        run_id, launch = (info.id, info.launch) if info else ("", 0)
        files = self._curves.rows, self._times.rows, self._guarded.rows
        is_other = (self._launch > 0 and run_id != self._run_id) or launch < self._launch
        return is_other or any(each.is_replaced() for each in files)

    def _signs_of_life(self, status: dict[str, Any], info: RunInfo | None) -> dict[str, Any]:
        """Return that by which the page tells a run that works from one that stands still."""
        signs = {"last_step_at": self._times.last_ended(), "longest_step": None, "alive_at": None}
        # Under a supervisor, a run is also running before its driver has the folder, and after.
        if info is None or info.driver_pid != status["driver_pid"]:
            return signs | {"phase": "starting"}
        if info.state != RunState.RUNNING:
            return signs | {"phase": "ending"}
        if info.launch in self._times.launches:
            signs["longest_step"] = max(self._times.recent_seconds())
        elif not any(
            a["state"] == ActorState.READY and a["role"] != WATCHDOG for a in status["actors"]
        ):
            return signs | {"phase": "starting"}
        pulse = read_pulse(self.folder.watch(info.launch).driver_pulse)
        reported = max((node["time"] for node in status["nodes"]), default=None)
        return signs | {"phase": None, "alive_at": pulse.since or reported}

    def _course(self, status: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the fork, the changes and the rollbacks, for the marks on the curves."""
        events = [(e["step"], "rollback", Rollback(**e).describe()) for e in status["rollbacks"]]
        events += [
            (each["step"], "change", Change(**redact(each)).describe())
            for each in status["changes"]
        ]
        if origin := status["forked_from"]:
            events.insert(0, (origin["step"], "fork", f"forked from {origin['path']}"))
        shown = sorted(events, key=lambda each: each[0])[-_SAVES:]
        return [{"step": step, "kind": kind, "text": text[:_TEXT]} for step, kind, text in shown]

    def _listed_snapshots(self) -> list[dict[str, Any]]:
        """List them anew only after a step or a save, as each one's mark is read whole."""
        mark = mark_to_show(self.folder)
        key = mark, self._saves_revision, snapshots.stored_steps(self.folder)
        if key != self._snapshots[0]:
            self._snapshots = key, snapshots.listing(self.folder, mark)
        return self._snapshots[1]

    def view(self, options: ViewOptions, *, everything: bool = False) -> dict[str, Any]:
        """Return one viewer's data. With `everything`, it has that of every possible choice."""
        summary, trainings = self.summary(), self._trainings
        curves, times, config, others = self._curves, self._times, self._config, {}
        if summary["training"]:
            curves, times, config = trainings.curves, trainings.times, trainings.config
            others = trainings.other_curves()
        names = {name: (curves, name) for name in curves.names} | others
        hosts = [node["host"] for node in summary["nodes"]]
        hosts += [host for host in self._histories.catch_up() if host not in hosts]
        metric = next((e for e in (options.metric, "reward", "loss", *names) if e in names), None)
        sent = {n: each for n, each in names.items() if everything or n == metric}
        host = next((each for each in (options.host, *hosts) if each in hosts), None)
        epoch, _, revision = options.seen.partition(".")
        seen = int(revision[:9]) if epoch == self._epoch and revision.isdecimal() else -1
        problems = self._incidents.problems | self._warnings.problems
        return summary | {
            "config": config,
            "snapshots": self._listed_snapshots(),
            "metrics": [*names],
            "metric": metric,
            "curves": [[n, each.curve(name)] for n, (each, name) in sent.items()],
            "nulls": [[n, each.nulls(name)] for n, (each, name) in sent.items()],
            "steps_a_point": (names[metric][0] if metric else curves).width,
            "bars": times.bars(),
            "hosts": hosts,
            "host": host,
            "memory": [
                [each, self._chart(summary, each, None if everything else options.actor)]
                for each in hosts
                if everything or each == host
            ],
            "warnings": self._newest_warnings,
            "problems": list(problems.values())[:_WARNINGS],
            "seen": f"{self._epoch}.{self._incidents.revision}",
            "all_incidents": seen < 0,
            "incidents": [] if seen == self._incidents.revision else self._incidents_since(seen),
        }

    def _chart(self, summary: dict[str, Any], host: str, actor: str | None) -> Any:
        if summary["guard"]:
            return self._guarded.chart(actor)
        now = None
        for node in summary["nodes"] if summary["state"] == RunState.RUNNING else ():
            if node["host"] == host:
                here = (each for each in summary["actors"] if each["host"] == host)
                sizes = {each["name"]: each["memory"] // MIB for each in here if each["memory"]}
                now = round(node["time"], 1), node["used"] // MIB, sizes
        return self._histories.chart(host, now, actor)

    def _incidents_since(self, revision: int) -> list[dict[str, Any]]:
        def shown(path: Path, incident: Incident) -> dict[str, Any]:
            fields = {name: redact(getattr(incident, name)) for name in _OF_AN_INCIDENT}
            return fields | {"id": path.stem, "stderr": fields["stderr"][-_TEXT:]}

        entries = self._incidents.entries.items()
        return [shown(path, entry.value) for path, entry in entries if entry.revision > revision]

    def _catch_up_with_incidents(self) -> None:
        self._incidents.follow_folder(self.folder.incidents)
        self._warnings.follow_folder(self.folder.warnings)
        if self._revisions == (revisions := (self._incidents.revision, self._warnings.revision)):
            return
        self._revisions = revisions
        incidents, warnings = self._incidents.values(), self._warnings.values()
        self._restarts = count_restarts(incidents, warnings)
        self._causes = Counter(each.cause for each in incidents)
        costly = [each for each in incidents if each.actor != WATCHDOG]  # no call waits for it
        self._open = [
            e.time - e.seconds_lost for e in costly if e.outcome == IncidentOutcome.RECOVERING
        ]
        self._lost = union(map(_span_of, costly))
        self._newest_warnings = [
            redact({key: getattr(each, key) for key in ("time", "step", "text", "stacks")})
            for each in heapq.nlargest(_WARNINGS, warnings, key=lambda each: each.time)
        ]

    def _catch_up_with_saves(self, roles: set[str]) -> None:
        self._saves.follow([self.folder.actor(role).history.saves for role in roles])
        if self._saves_revision == self._saves.revision:
            return
        self._saves_revision = self._saves.revision
        every = [
            (save.time, History(path.parent), entry.value.actor, save)
            for path, entry in self._saves.entries.items()
            for save in entry.value.recent
        ]
        self._checkpoints = [
            vars(save) | {"actor": actor, "kept": history.checkpoint(save.position).exists()}
            for _, history, actor, save in heapq.nlargest(_SAVES, every, key=lambda each: each[0])
        ]


def _span_of(incident: Incident) -> Span:
    ended = incident.closed_at or incident.time
    return ended - incident.seconds_lost, ended


def _shortened(values: dict[str, Any]) -> dict[str, Any]:
    """Keep only the single values, and cut long text."""
    single = {name: v for name, v in values.items() if not isinstance(v, list | dict)}
    return {name: v[:_TEXT] if isinstance(v, str) else v for name, v in single.items()}
