"""Loses or damages the copies in a trial's fast tier."""

import os
import signal

from raykeep.checkpoint import dtypes
from raykeep.drill.trial import Trial
from raykeep.fast_tier import client
from raykeep.probe.processes import is_running

_GONE_SECONDS = 30.0


def actors_with_a_copy(trial: Trial) -> list[str]:
    found = []
    for label, held in sorted(client.files(trial.folder.run).items()):
        with held:
            found += [label] * bool(held.index)
    return found


def lose(trial: Trial) -> bool:
    """Kill the holder, with which every copy on the node goes. False if the trial has none."""
    if (pid := client.holder_pid(trial.folder.run)) is None or not trial.owns(pid):
        return False
    os.kill(pid, signal.SIGKILL)
    return trial.until(lambda: not is_running(pid), "the holder's end", _GONE_SECONDS)


def damage(trial: Trial, actor: str) -> bool:
    """Change a bit of an actor's newest copy. False if it has none.

    The bit is in the largest array that is not frozen, as a recovery need not read a frozen one.
    """
    from raykeep.actor.saving.arena import stored_copies

    is_done = False
    for label, held in client.files(trial.folder.run).items():
        with held:
            if label == actor and (copies := stored_copies(held)):
                manifest = max(copies, key=lambda each: each.position).manifest
                frozen = set(manifest.layout["frozen"])
                size, start = max(
                    (dtypes.nbytes(each.dtype, each.shape), each.chunks[0].start)
                    for key, each in manifest.arrays.items()
                    if key not in frozen
                )
                byte = os.pread(held.fd, 1, at := start + size // 2)
                is_done = bool(byte and os.pwrite(held.fd, bytes([byte[0] ^ 0x10]), at))
    return is_done
