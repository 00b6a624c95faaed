"""Implements `raykeep stop`. It asks through the run folder, so it works from any machine."""

import os
import socket
import time
from argparse import Namespace

from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.store.rounds import folder_to_show, folders_of_nodes
from raykeep.store.states import RunState
from raykeep.store.status import lock_holders, read_status
from raykeep.store.stop import StopRequest, read_stop, write_stop
from raykeep.supervisor.senders import user_name
from raykeep.util import disk

_TAKES_LONG = 60.0


def stop(arguments: Namespace) -> None:
    run, grace = arguments.run, arguments.grace
    folder = RunFolder(disk.local_path(run))
    if (state := read_status(folder_to_show(folder))["state"]) != RunState.RUNNING:
        print(f"{run} is not running: it is {state}")
        return
    who = f"process {os.getpid()} (user {user_name(os.getuid())}, on {socket.gethostname()})"
    request, asked = StopRequest("none", f"`raykeep stop` was run by {who}", grace), False
    long_at = time.monotonic() + _TAKES_LONG
    while running := [each for each in folders_of_nodes(folder) if any(lock_holders(each))]:
        # A driver that starts clears old requests.
        for each in (each for each in running if not asked or read_stop(each) is None):
            try:
                write_stop(each, request)
            except OSError as error:
                raise RaykeepError(f"{folder.unwritable(error)}; send it SIGTERM") from error
        asked = True
        if time.monotonic() > long_at:
            print("It is still stopping. `raykeep stop --grace 0` ends it at once.", flush=True)
            long_at = float("inf")
        time.sleep(0.1)
    status = read_status(folder_to_show(folder))
    print(f"{run}: {status['state']} after step {status['step']}")
