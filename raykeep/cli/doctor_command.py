"""Runs a command for `raykeep doctor` up to where it would train, and reports its level."""

import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from raykeep.redaction import known
from raykeep.redaction.hiding import redact
from raykeep.store import launching
from raykeep.store.launching import Launch, Level
from raykeep.store.supervision import FOLDER_VARIABLE
from raykeep.supervisor import descendants
from raykeep.supervisor.launched import ray_address_files, shows_training, why_no_trainer
from raykeep.supervisor.preflight import Check
from raykeep.util import plugin

_PLUGIN = "raykeep.launch"
_SECONDS_FOR_A_TRAINER = 120.0  # to be imported, after whatever the script does first
# A script may open its W&B run before it builds its trainer.
_FOR_A_CHECK = {"PYTHONUNBUFFERED": "1", "WANDB_MODE": "disabled"}
_LAST_WORDS, _LAST_LINES = 16_000, 8


def check_command(command: Sequence[str]) -> list[Check]:
    known.learn(os.environ, list(command))
    descendants.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="raykeep-doctor-") as top:
        launch = Launch(top, uuid.uuid4().hex, scratch=top, is_doctors=True)
        launch.files.path.mkdir()
        launch.files.hooks.touch()
        try:
            code = _run(command, launch)
        except OSError as error:
            return [Check("command", "problem", f"cannot run {command[0]}: {error.strerror}")]
        return _checks(launch, code)


def _run(command: Sequence[str], launch: Launch) -> int | None:
    """Return the command's exit status, or None if it was ended from here."""
    others, began = descendants.living(), time.monotonic()
    variables = launch.environment() | {plugin.VARIABLE: _PLUGIN, FOLDER_VARIABLE: launch.path}
    with launch.folder.log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables | _FOR_A_CHECK,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: descendants.end_with_parent(signal.SIGKILL),
        )
    try:
        while process.poll() is None and launching.read_level(launch.folder) is None:
            has_waited = time.monotonic() - began > _SECONDS_FOR_A_TRAINER
            if has_waited and not launching.read_hooks(launch, "imports"):
                break
            if shows_training(_last_words(launch.folder.log)):
                break
            time.sleep(0.1)
        return process.returncode
    finally:
        stale = ray_address_files(descendants.living(but=others))
        descendants.kill_all(but=others)
        process.returncode = process.returncode or 0  # it was reaped with the rest
        for path in stale:
            path.unlink(missing_ok=True)


def _last_words(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LAST_WORDS, 0))
        return file.read().decode(errors="replace")


def _checks(launch: Launch, code: int | None) -> list[Check]:
    if ending := launching.read_ending(launch):
        return [Check("command", "problem", "; ".join(ending.evidence))]
    level, output = launching.read_level(launch.folder), _last_words(launch.folder.log)
    if level is None and (code or "Traceback (most recent call last)" in output):
        lines = "".join(f"\n  | {line}" for line in output.splitlines()[-_LAST_LINES:])
        return [Check("command", "problem", redact(f"it fails before it trains:{lines}"))]
    level = level or Level(launching.RESTARTS, why_no_trainer(launch), launch.id)
    grade = "ok" if level.name in (launching.ACTORS, launching.STEPS) else "warning"
    return [
        Check("level", grade, redact(str(level))),
        *(Check("trainer", its_grade, text) for its_grade, text in level.problems),
    ]
