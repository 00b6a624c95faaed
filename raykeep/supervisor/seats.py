"""Finds the folder of this node's supervisor, when a job is launched once on each of its nodes."""

import hashlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from raykeep import timeouts
from raykeep.errors import RaykeepError
from raykeep.probe.processes import age
from raykeep.redaction.hiding import redact
from raykeep.rules.placement import place_of
from raykeep.store.folder import RunFolder
from raykeep.store.rounds import Place, Round, folders_of_nodes, last_members
from raykeep.store.supervision import read_heartbeat, read_supervision
from raykeep.supervisor.config import Seat
from raykeep.util import lock

_SECONDS_TO_SHOW = 5.0  # in which a script on this host has started its launcher


def in_a_seat(folder: RunFolder, command: Sequence[str], supervise: Callable[[Seat], int]) -> int:
    """Call `supervise` with the first free seat. Another node may be quicker to take one."""
    refusal = None
    for seat in _seats(folder, command):
        if seat.node:
            _prepare(seat)
        try:
            return supervise(seat)
        except RaykeepError as error:
            if not lock.is_held(seat.folder.supervisor_lock):
                raise
            refusal = refusal or error
    raise refusal or _in_use(folder)


def _seats(folder: RunFolder, command: Sequence[str]) -> Iterator[Seat]:
    digest = hashlib.sha256(repr(redact(list(command))).encode()).hexdigest()[:16]
    seat = Seat(folder, 0, place_of(command, os.environ), digest, time.time() - age())
    if (earlier := _seat_of_its_own_job(seat)) is not None and not _is_taken(earlier):
        yield earlier
    if seat.place is not None and seat.place.node is not None:
        holder = _place_of_the_holder(folder, None) if seat.place.node and _is_taken(seat) else None
        if holder is not None and holder.node == seat.place.node:
            return
        yield replace(seat, node=seat.place.node)
        return
    # A script hides its launcher, but it may have shown that in this folder before.
    same = [each for each in last_members(folder) if each.command_hash == digest]
    seat = replace(seat, place=seat.place or next((each.place for each in same), None))
    for node in [each.node for each in same if each.host == socket.gethostname()] or [0]:
        if not _is_taken(mine := replace(seat, node=node)):
            yield mine
    if not _is_taken(seat):
        yield seat
    place = _place_of_the_holder(folder, None if seat.place else command[0])
    for node in range(1, place.most if place else 0):
        if not _is_taken(further := replace(seat, node=node, place=seat.place or place)):
            yield further


def _seat_of_its_own_job(seat: Seat) -> Seat | None:
    """Find this command's job in a folder that no other node shares, whatever its number says."""
    folder = seat.shared
    used = [e for e in folders_of_nodes(folder) if read_supervision(e) or e.read_info()]
    if len(used) != 1:
        return None
    found = replace(seat, node=0 if used[0] == folder else int(used[0].path.name))
    if seat.place is None and not found.node:
        return None  # its usual seat, and a script may yet show its place
    if used[0].read_info() is not None:  # a run has one driver, on whichever node
        return found
    if seat.place is None or not seat.place.node or not (record := read_supervision(used[0])):
        return None
    place = next((e.place for e in last_members(folder)), place_of(record.command, os.environ))
    return found if place is not None and place.node == seat.place.node else None


def _is_taken(seat: Seat) -> bool:
    with seat.shared.writing():
        return seat.shared.path.is_dir() and lock.is_held(seat.folder.supervisor_lock)


def _place_of_the_holder(folder: RunFolder, program: str | None) -> Place | None:
    """Wait until the folder's job shows that it has several nodes, or refuse the folder.

    With `program`, nothing says so of this command, so it must begin as the holder's does.
    """
    began, has_said = time.time(), False
    while lock.is_held(folder.supervisor_lock):
        holder, beat = read_supervision(folder), read_heartbeat(folder)
        is_there = holder is not None and holder.exit_status is None
        if holder and is_there and (not holder.guard or program not in (None, holder.command[0])):
            break
        if alive := [each for each, is_alive in Round.latest(folder).members() if is_alive]:
            return alive[0].place
        if beat is not None and beat.host != socket.gethostname():
            if not has_said:
                text = f"waiting to see if the job on {beat.host} in {folder.path} has more nodes"
                print(f"raykeep: {text}", file=sys.stderr, flush=True)
            has_said, deadline = True, began + timeouts.current.rejoin
        else:
            since = folder.supervision.stat().st_mtime if is_there else began
            deadline = min(since, began) + _SECONDS_TO_SHOW
        if time.time() > deadline:
            break
        time.sleep(0.1)
    else:
        return None
    raise _in_use(folder)


def _in_use(folder: RunFolder) -> RaykeepError:
    holder = read_supervision(folder)
    return folder.in_use(holder.pid if holder else None)


def _prepare(seat: Seat) -> None:
    folder = seat.shared
    with folder.writing():
        folder.require_no_other_log()
        folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.supervisor.mkdir(mode=0o700, exist_ok=True)
        folder.supervisor_lock.touch()
        seat.folder.supervisor.mkdir(mode=0o700, parents=True, exist_ok=True)
        seat.folder.supervisor_lock.touch()
