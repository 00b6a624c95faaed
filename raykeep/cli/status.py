"""Implements `raykeep status`, which prints a run's state, actors and incidents."""

import json
import shlex
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from raykeep.cli.follow import follow, follow_json
from raykeep.diagnose.causes import DEEP, Verdict
from raykeep.diagnose.log_lines import printable
from raykeep.history.postmortem import status_with_cause
from raykeep.store import fast_tier, snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, describe_losses
from raykeep.store.launching import CHECKPOINTS, STEPS, Level
from raykeep.store.lineage import Change, Rollback
from raykeep.store.rounds import folder_to_show
from raykeep.store.states import RunState
from raykeep.store.supervision import SignalRecord
from raykeep.util import disk
from raykeep.util.memory import amount

_INCIDENTS_SHOWN = 10


def show_status(arguments: Namespace) -> None:
    run, as_json, following = arguments.run, arguments.json, arguments.follow
    folder = folder_to_show(RunFolder(disk.local_path(run)))
    if as_json and following:
        follow_json(folder)
        return
    status = status_with_cause(folder)
    print(json.dumps(status, indent=2) if as_json else "\n".join(_lines(run, status)), flush=True)
    if following and status["state"] == RunState.RUNNING:
        follow(folder, status)
        print("\n".join(["", *_state(run, status_with_cause(folder))]))


def _of_node(node: dict[str, Any]) -> str:
    memory = node["memory"]
    parts = [f"{amount(memory['used'])} of {amount(memory['limit'])} used ({memory['source']})"]
    parts += [f"Ray kills at {amount(n)}" for n in [memory["ray_threshold"]] if n]
    spaces = {"/dev/shm": node["shm"], "disk": node["disk"]}
    parts += [f"{name} has {amount(each['free'])} free" for name, each in spaces.items() if each]
    tier = f"\n  {printable(fast_tier.describe(node['fast_tier']))}" if node["fast_tier"] else ""
    return f"{node['host']}: {'; '.join(parts)}{tier}"


def _state(run: str, status: dict[str, Any]) -> Iterator[str]:
    state, supervisor = status["state"], status["supervisor"]
    of = "" if status["steps"] is None else f" of {status['steps']}"
    shown = status["training"] and status["trainings"][status["training"] - 1]
    driver = f", {'' if shown else 'driver '}pid {status['driver_pid']}"
    driver *= state == RunState.RUNNING
    which = f" in training {status['training']}" if shown and status["trainings"][1:] else ""
    if supervisor and supervisor["guard"] and status["steps"] is None and not shown:
        code = supervisor["exit_status"]
        how = f", pid {status['driver_pid']}" if state == RunState.RUNNING else ""
        how = how if code is None else f", exit status {code}"
        how += f", step {status['step']}" * (state == RunState.RUNNING and status["step"] > 0)
        yield f"{run}: {state}{how}: {printable(shlex.join(supervisor['command']))}"
    else:
        yield f"{run}: {state}, {status['step']}{of} steps finished{which}{driver}"
    if status["error"]:
        error, cause = status["error"], status["cause"]
        if cause in DEEP and f"({cause})" not in error:  # as an incident's report has it already
            verdict = Verdict(cause, [])
            yield f"{verdict.summary} ({cause}): {verdict.advice}"
        yield error
    elif status["cause"] not in (None, "none"):
        verdict = Verdict(status["cause"], status["evidence"])
        yield f"{verdict.summary} ({verdict.cause}): {'; '.join(verdict.evidence)}"
    else:
        yield from status["evidence"] if state == RunState.STOPPED else ()
    if state in (RunState.DEAD, RunState.STOPPED) and status["steps"] is not None:
        is_behind = shown and shown["saved"] != status["step"]
        yield f"The same command goes on from {_place(shown['saved']) if is_behind else 'here'}."


def _place(step: int) -> str:
    return f"the end of step {step}" if step else "its beginning"


def _of_a_launch(status: dict[str, Any]) -> Iterator[str]:
    if level := status["level"]:
        yield printable(str(Level(**level, launch="")))
    for number, each in enumerate(trainings := status["trainings"], 1):
        if len(trainings) > 1:
            state = "finished" if each["finished"] else "not finished"
            count = f", at step {each['step']} of {each['steps']}" * bool(each["steps"])
            yield f"training {number} is {state}{count}, in {each['path']}"
        if each["checkpoint"] and each["level"] == CHECKPOINTS:
            yield f"last checkpoint: {each['checkpoint']}"
        if number == status["training"]:
            yield from _saved(each, is_running=status["state"] == RunState.RUNNING)


def _saved(training: dict[str, Any], *, is_running: bool) -> Iterator[str]:
    if is_running:
        yield f"after a death it would go on from {_place(training['saved'])}"
    if training["level"] == STEPS:
        step = training["durable"]
        yield f"the run folder has {'no state' if step is None else f'the state of step {step}'}"


def _course(status: dict[str, Any]) -> Iterator[str]:
    if trouble := status["divergence"]:
        yield f"warning: since step {trouble['since']}, {trouble['text']}"
    if mirror := status["mirror"]:
        held = "no current snapshot" if mirror["step"] is None else f"step {mirror['step']}"
        yield f"mirror: {mirror['uri']} has {held}" + f"; it {mirror['error']}" * bool(
            mirror["error"]
        )
    if origin := status["forked_from"]:
        yield f"forked from {origin['path']} at step {origin['step']}"
    for each in status["changes"][-_INCIDENTS_SHOWN:]:
        yield f"changed after step {each['step']}: {Change(**each).describe()}"
    for each in status["rollbacks"][-_INCIDENTS_SHOWN:]:
        aside = f"; the later history is in {each['set_aside']}" * bool(each["set_aside"])
        yield f"{Rollback(**each).describe()} ({each['by']}){aside}"


def _lines(run: str, status: dict[str, Any]) -> Iterator[str]:
    yield from _state(run, status)
    yield from _of_a_launch(status)
    for each in status["launchers"] or filter(None, [status["supervisor"]]):
        if "node" in each:
            restarts = f"{each['restarts']} restart{'s' * (each['restarts'] != 1)}"
            node = f"node {each['node']} ({each['host']})"
            yield f"{node}: {each['state']}, {restarts}, output in {each['log']}"
        for process in [] if status["actors"] else each["processes"][:_INCIDENTS_SHOWN]:
            yield f"{amount(process['memory']):>10}  {process['name']}"
        if each["fast_tier"] and status["training"]:
            yield printable(fast_tier.describe(each["fast_tier"]))
    if status["check"]:
        yield f"check of the last resume: {status['check']}"
    if status["snapshots"]:
        steps = ", ".join(map(snapshots.describe, status["snapshots"]))
        again = f"; steps lost by going back: {status['steps_lost']}" * bool(status["steps_lost"])
        yield f"snapshots: step {steps}{again}"
    yield from _course(status)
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
        when = "" if warning["step"] is None else f" at step {warning['step']}"
        yield f"warning{when}: {warning['text']}"
    outside = [SignalRecord(**each) for each in status["signals"] if not each["from_the_job"]]
    for each in outside[-_INCIDENTS_SHOWN:]:
        yield f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(each.time))} {each}"
    if incidents := [Incident(**each) for each in status["incidents"]]:
        shown = f"; the last {_INCIDENTS_SHOWN}" if len(incidents) > _INCIDENTS_SHOWN else ""
        lost = 0 if status["snapshots"] else status["steps_lost"]  # or their line has it
        yield f"\n{describe_losses(incidents, lost)}{shown}:"
        yield from (incident.report() for incident in incidents[-_INCIDENTS_SHOWN:])
