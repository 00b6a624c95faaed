"""`raykeep status`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raykeep.memory import amount
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.status import read_status

_INCIDENTS_SHOWN = 10


def show_status(run: str, *, as_json: bool) -> None:
    status = read_status(RunFolder(Path(run).expanduser()))
    print(json.dumps(status, indent=2) if as_json else "\n".join(_lines(run, status)))


def _of_node(node: dict[str, Any]) -> str:
    memory = node["memory"]
    parts = [f"{amount(memory['used'])} of {amount(memory['limit'])} used ({memory['source']})"]
    parts += [f"Ray kills at {amount(n)}" for n in [memory["ray_threshold"]] if n]
    spaces = {"/dev/shm": node["shm"], "disk": node["disk"]}
    parts += [f"{name} has {amount(each['free'])} free" for name, each in spaces.items() if each]
    return f"{node['host']}: {'; '.join(parts)}"


def _lines(run: str, status: dict[str, Any]) -> Iterator[str]:
    state = status["state"]
    of = "" if status["steps"] is None else f" of {status['steps']}"
    driver = f", driver pid {status['driver_pid']}" if state == "running" else ""
    yield f"{run}: {state}, {status['step']}{of} steps finished{driver}"
    if state == "dead":
        yield "Its driver ended without a word. The same command goes on from here."
    if status["error"]:
        yield status["error"]
    yield from (f"{name} is waiting for {what}" for name, what in status["waiting"].items())
    yield from (f"{key}: {value}" for key, value in status["summary"].items())
    if status["actors"]:
        width = max(len(actor["name"]) for actor in status["actors"])
        yield f"\n{'actor':<{width}}  {'pid':>8}  restarts  {'memory':>9}  state"
        for actor in status["actors"]:
            doing = f", {actor['doing']}" if actor["doing"] else ""
            size = amount(actor["memory"]) if actor["memory"] else "-"
            yield (
                f"{actor['name']:<{width}}  {actor['pid'] or '-':>8}  "
                f"{actor['restarts']:>8}  {size:>9}  {actor['state']}{doing}"
            )
    for actor in status["actors"]:
        if actor["checkpoint"] and actor["checkpoint"]["error"]:
            yield f"{actor['name']}'s last save failed: {actor['checkpoint']['error']}"
    yield from (f"\n{_of_node(node)}" for node in status["nodes"][:_INCIDENTS_SHOWN])
    for warning in status["warnings"][-_INCIDENTS_SHOWN:]:
        yield f"warning at step {warning['step']}: {warning['text']}"
    if incidents := status["incidents"]:
        lost = sum(incident["seconds_lost"] for incident in incidents)
        shown = f"; the last {_INCIDENTS_SHOWN}" if len(incidents) > _INCIDENTS_SHOWN else ""
        count = f"{len(incidents)} incident{'s' * (len(incidents) > 1)}"
        yield f"\n{count}, {lost:.1f} s lost{shown}:"
        yield from (Incident(**incident).report() for incident in incidents[-_INCIDENTS_SHOWN:])
