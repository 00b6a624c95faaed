"""`raykeep explain`: why a run, or the job behind any log, died."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raykeep.diagnose import log_verdict
from raykeep.diagnose.causes import Verdict
from raykeep.diagnose.log_events import Story
from raykeep.diagnose.log_lines import printable
from raykeep.diagnose.log_text import passages
from raykeep.diagnose.log_verdict import Finding
from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.status import read_status

_LOG_SUFFIXES = {".log", ".out", ".err", ".txt"}
_EARLIER_SHOWN = 5


def explain(sources: Sequence[str], *, as_json: bool) -> None:
    folder = RunFolder(Path(sources[0]).expanduser())
    runs = [each for each in sources if RunFolder(Path(each).expanduser()).read_info()]
    if runs and len(sources) > 1:
        raise RaykeepError(f"{printable(runs[0])} is a run folder, which is explained on its own")
    document = _of_run(folder) if runs else _of_logs(sources)
    if as_json:
        print(json.dumps(document, indent=2))
        return
    text = "\n".join(map(printable, _lines(document)))
    print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def _document(finding: Finding, notes: list[str]) -> dict[str, Any]:
    return asdict(finding) | {"summary": finding.summary, "advice": finding.advice, "notes": notes}


def _of_logs(sources: Sequence[str]) -> dict[str, Any]:
    notes: list[str] = []
    stories = {name: _story(name, notes) for source in sources for name in _files(source)}
    if not any(story.lines for story in stories.values()):
        raise RaykeepError(f"{printable(', '.join(stories))}: there is no text to read")
    return _document(log_verdict.explain(stories), notes)


def _files(source: str) -> list[str]:
    path = Path(source).expanduser()
    if source == "-" or not path.is_dir():
        return [source]
    found = [p for p in path.rglob("*") if p.is_file() and _LOG_SUFFIXES & set(p.suffixes)]
    if not found:
        raise RaykeepError(f"{printable(source)} is not a raykeep run folder, and holds no log")
    return sorted(map(str, found))


def _story(name: str, notes: list[str]) -> Story:
    if name == "-":
        return log_verdict.story_of(passages(sys.stdin.buffer, "standard input", notes))
    try:
        with Path(name).expanduser().open("rb") as file:
            return log_verdict.story_of(passages(file, printable(name), notes))
    except OSError as error:
        raise RaykeepError(f"cannot read {printable(name)}: {error.strerror}") from error


def _of_run(folder: RunFolder) -> dict[str, Any]:
    """What ended the run. If nothing did, the last death that it came back from."""
    status, info = read_status(folder), folder.read_info()
    assert info is not None
    state, incidents = status["state"], [Incident(**each) for each in status["incidents"]]
    lost = [each for each in incidents if each.outcome == "lost" and each.launch == info.launch]
    notes = [f"the run is {state}, with {status['step']} steps finished"]
    notes += [each["text"] for each in status["warnings"][-_EARLIER_SHOWN:]]
    chosen = next(iter(lost or ([] if info.cause or state == "dead" else incidents[-1:])), None)
    notes += [f"also: {i.headline()}" for i in incidents[-_EARLIER_SHOWN:] if i is not chosen]
    if chosen is not None:
        group, _, rank = chosen.actor.rpartition("/")
        where = int(rank) if group and rank.isdigit() else None, chosen.actor, chosen.step
        finding = Finding(chosen.cause, chosen.evidence, *where, doing=chosen.doing)
        own = {"advice": chosen.advice, "done": chosen.done, "stacks": chosen.stacks}
        return _document(finding, notes) | own | {"state": state}
    told = info.error or ("the driver called sys.exit" if info.cause else "no actor has died")
    verdict = Verdict(info.cause or "none", [told.strip()[-600:]])
    if state == "dead":
        verdict = Verdict(
            "unknown", [f"its driver, process {info.driver_pid}, ended without a word"]
        )
    elif info.cause == "interrupted":
        verdict = Verdict(info.cause, ["the driver got KeyboardInterrupt"])
    actor = None if verdict.cause == "none" else "the driver"
    finding = Finding(verdict.cause, verdict.evidence, actor=actor, step=status["step"])
    return _document(finding, notes) | {"state": state}


def _lines(document: dict[str, Any]) -> list[str]:
    rank, step, cause = document["rank"], document["step"], document["cause"]
    who = document["actor"] or ("the job" if rank is None else f"rank {rank}")
    if rank is not None and document["actor"] and "state" not in document:
        who += f" (rank {rank})"
    when = " ".join(filter(None, [None if step is None else f"at step {step}", document["doing"]]))
    headline = f"{who} died {when}".rstrip() + f": {document['summary']} ({cause})"
    rows = {
        "evidence": [line for each in document["evidence"] for line in each.splitlines()],
        "stacks": (document.get("stacks") or "").splitlines()[:20],
        "done": [document.get("done")],
        "next": [document["advice"]],
        "note": document["notes"],
    }
    lines = ["no death was found (none)" if cause == "none" else headline]
    for label, texts in rows.items():
        lines += [f"  {'' if n else label:<9} {t}" for n, t in enumerate(filter(None, texts))]
    return lines
