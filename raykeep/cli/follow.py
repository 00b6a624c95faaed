"""Implements `raykeep status --follow`. Leaving it does nothing to the run."""

import json
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

from raykeep.history.postmortem import status_with_cause
from raykeep.redaction.hiding import redact
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from raykeep.store.states import IncidentOutcome, RunState
from raykeep.store.status import lock_holders
from raykeep.util import lock

_POLL_SECONDS = 0.25
_TAIL_BYTES, _TAIL_LINES = 16_000, 10


def follow_json(folder: RunFolder) -> None:
    for status in _changes(folder):
        print(json.dumps(status), flush=True)


def follow(folder: RunFolder, shown: dict[str, Any]) -> None:
    """Print the log if a supervisor is writing one, and otherwise each step and incident."""
    if lock.is_held(folder.supervisor_lock) and folder.log.exists():
        with folder.log.open("rb") as log:
            _follow_log(folder, log)
        return
    printed = [each for each in shown["incidents"] if each["outcome"] != IncidentOutcome.RECOVERING]
    step = shown["step"]
    for status in _changes(folder):
        for incident in status["incidents"]:
            if incident not in printed and incident["outcome"] != IncidentOutcome.RECOVERING:
                printed.append(incident)
                print(Incident(**incident).report(), flush=True)
        if status["step"] != step:
            print(f"step {(step := status['step'])}/{status['steps']}", flush=True)


def _follow_log(folder: RunFolder, log: IO[bytes]) -> None:
    log.seek(max(folder.log.stat().st_size - _TAIL_BYTES, 0))
    data, going = b"".join(log.readlines()[-_TAIL_LINES:]), True
    print(flush=True)
    while going or data:
        shown = redact(data.decode(errors="surrogateescape"))
        sys.stdout.buffer.write(shown.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()
        time.sleep(0 if data else _POLL_SECONDS)
        going = any(lock_holders(folder))
        data = log.read(1 << 20)


def _changes(folder: RunFolder) -> Iterator[dict[str, Any]]:
    last = None
    while True:
        status = status_with_cause(folder)
        outcomes = [each["outcome"] for each in status["incidents"]]
        if (gist := (status["state"], status["step"], outcomes, len(status["warnings"]))) != last:
            last = gist
            yield status
        if status["state"] != RunState.RUNNING:
            return
        time.sleep(2 * _POLL_SECONDS)
