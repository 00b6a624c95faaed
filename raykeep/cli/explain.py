"""Implements `raykeep explain`, which says why a run, or the job behind any log, died."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raykeep.diagnose import log_verdict
from raykeep.diagnose.log_lines import printable
from raykeep.diagnose.log_story import LogEvents
from raykeep.diagnose.log_text import passages
from raykeep.diagnose.log_verdict import Finding
from raykeep.errors import RaykeepError
from raykeep.history.postmortem import status_with_cause
from raykeep.redaction.hiding import redact_quotes
from raykeep.store.folder import JOB, RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.rounds import folder_to_show
from raykeep.store.states import IncidentOutcome, RunState
from raykeep.store.supervision import SignalRecord, read_supervision

_LOG_SUFFIXES = {".log", ".out", ".err", ".txt"}
_EARLIER_SHOWN = 5


def explain(arguments: Namespace) -> None:
    sources = arguments.sources
    folder = folder_to_show(RunFolder(Path(sources[0]).expanduser()))
    runs = list(filter(_is_a_run, sources))
    if runs and len(sources) > 1:
        raise RaykeepError(f"{printable(runs[0])} is a run folder, which is explained on its own")
    document = redact_quotes(_of_run(folder) if runs else _of_logs(sources))
    if arguments.json:
        print(json.dumps(document, indent=2))
        return
    text = "\n".join(map(printable, _lines(document)))
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def _document(finding: Finding, notes: list[str]) -> dict[str, Any]:
    return asdict(finding) | {"summary": finding.summary, "advice": finding.advice, "notes": notes}


def _of_logs(sources: Sequence[str]) -> dict[str, Any]:
    notes: list[str] = []
    logs = {name: _story(name, notes) for source in sources for name in _files(source)}
    if not any(story.lines for story in logs.values()):
        raise RaykeepError(f"{printable(', '.join(logs))}: there is no text to read")
    return _document(log_verdict.explain(logs), notes)


def _files(source: str) -> list[str]:
    path = Path(source).expanduser()
    if source == "-" or not path.is_dir():
        return [source]
    found = [p for p in path.rglob("*") if p.is_file() and _LOG_SUFFIXES & set(p.suffixes)]
    if not found:
        raise RaykeepError(f"{printable(source)} is not a raykeep run folder, and holds no log")
    return sorted(map(str, found))


def _story(name: str, notes: list[str]) -> LogEvents:
    if name == "-":
        return log_verdict.events_of(passages(sys.stdin.buffer, "standard input", notes))
    try:
        with Path(name).expanduser().open("rb") as file:
            return log_verdict.events_of(passages(file, printable(name), notes))
    except OSError as error:
        raise RaykeepError(f"cannot read {printable(name)}: {error.strerror}") from error


def _is_a_run(source: str) -> bool:
    folder = folder_to_show(RunFolder(Path(source).expanduser()))
    return bool(folder.read_info() or read_supervision(folder))


def _of_run(folder: RunFolder) -> dict[str, Any]:
    """Explain what ended the run, or if nothing did, the last death that it came back from."""
    status, info, supervision = (
        status_with_cause(folder),
        folder.read_info(),
        read_supervision(folder),
    )
    state, incidents = status["state"], [Incident(**each) for each in status["incidents"]]
    launch = info.launch if info else supervision.attempt if supervision else 0
    lost = [
        each for each in incidents if each.outcome == IncidentOutcome.LOST and each.launch == launch
    ]
    has_steps = info or status["steps"] is not None
    count = f"the run is {state}, with {status['step']} steps finished"
    notes = [count if has_steps else f"it is {state}"]
    notes += [each["text"] for each in status["warnings"][-_EARLIER_SHOWN:]]
    cause = status["cause"] or "none"
    ended = cause != "none" or (state == RunState.STOPPED and status["evidence"])
    chosen = next(iter(lost or ([] if ended else incidents[-1:])), None)
    notes += [f"also: {i.headline()}" for i in incidents[-_EARLIER_SHOWN:] if i is not chosen]
    signals = [str(SignalRecord(**each)) for each in status["signals"] if not each["from_the_job"]]
    notes += [each for each in signals[-_EARLIER_SHOWN:] if each not in status["evidence"]]
    if chosen is not None:
        rank = re.fullmatch(r"(?:.+/|rank )([0-9]+)", chosen.actor)
        where = int(rank[1]) if rank else None, chosen.actor, chosen.step
        finding = Finding(chosen.cause, chosen.evidence, *where, doing=chosen.doing)
        own = {"advice": chosen.advice, "done": chosen.done, "stacks": chosen.stacks}
        return _document(finding, notes) | own | {"state": state}
    message = status["error"] or ("the driver called sys.exit" if ended else "nothing has died")
    evidence = status["evidence"] or [message.strip()[-600:]]
    if info is None and supervision is not None:
        finding = Finding(cause, evidence, supervision.rank, supervision.died, supervision.step)
    else:
        actor = None if cause == "none" else "the driver"
        finding = Finding(cause, evidence, actor=actor, step=status["step"])
    return _document(finding, notes) | {"state": state}


def _lines(document: dict[str, Any]) -> list[str]:
    rank, step, cause = document["rank"], document["step"], document["cause"]
    who = document["actor"] or (JOB if rank is None else f"rank {rank}")
    if rank is not None and document["actor"] and "state" not in document:
        who += f" (rank {rank})"
    when = " ".join(filter(None, [None if step is None else f"at step {step}", document["doing"]]))
    verb = (
        "stopped"
        if document.get("state") == RunState.STOPPED and not document.get("done")
        else "died"
    )
    headline = f"{who} {verb} {when}".rstrip() + f": {document['summary']} ({cause})"
    rows = {
        "evidence": [line for each in document["evidence"] for line in each.splitlines()],
        "stacks": (document.get("stacks") or "").splitlines()[:20],
        "done": [document.get("done")],
        "next": [document["advice"]],
        "note": document["notes"],
    }
    if document["evidence"][:1] in ([log_verdict.SILENCE], [log_verdict.SUSPECTS]):
        headline = f"the log does not say how the job ended ({cause})"
    elif cause == "none":
        headline = "no death was found (none)"
    lines = [headline]
    for label, texts in rows.items():
        lines += [f"  {'' if n else label:<9} {t}" for n, t in enumerate(filter(None, texts))]
    return lines
