"""Joins a Ray cluster, or starts one that keeps to this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray

from raykeep._ray import embedded, runtime
from raykeep.errors import RaykeepError
from raykeep.store.pulse import STOP_SIGNALS
from raykeep.util.log import ignoring

_JOIN_TIMEOUT = 20.0
# And so Ray. Not NumPy or torch, which fix their number of threads when they are imported.
_PRELOADED = "raykeep.watchdog.service"


@dataclass(frozen=True)
class Cluster:
    dashboard: str | None = None
    lacks: list[str] = field(default_factory=list)  # what raykeep cannot do on this release of Ray
    is_embedded: bool = False
    # Of an embedded one:
    vitals: dict[str, int] = field(default_factory=dict)
    processes: list[psutil.Process] = field(default_factory=list)

    def kill(self) -> None:
        """Kill an embedded cluster's processes and their descendants."""
        everyone = list(self.processes)
        for each in self.processes:
            with ignoring(psutil.Error):
                each.suspend()  # so that it starts no more
                everyone += each.children(recursive=True)
        for each in everyone:
            with ignoring(psutil.Error):
                each.kill()

    def death(self) -> tuple[str, str] | None:
        """Return the name of an embedded raylet or GCS that has ended, and how it did."""
        for name, pid in self.vitals.items():
            with ignoring(ChildProcessError):
                if end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    how = f"exited with code {end.si_status}"
                    if end.si_code != os.CLD_EXITED:
                        how = f"was ended by {signal.Signals(end.si_status).name}"
                    return name, f"its {name}, process {pid}, {how}"
        return None


@contextmanager
def connected(hook: str | None = None, *, ray_init: Mapping[str, Any] = {}) -> Iterator[Cluster]:
    """Join `RAY_ADDRESS` or start an embedded cluster, unless Ray is connected already.

    An embedded cluster's dashboard asks the server at `hook` first for each of its paths.
    """
    if ray.is_initialized():
        yield _joined()
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Ray's core replaces the handler, and ray.shutdown does not put it back.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(ray.shutdown)
        address = ray_init.get("address") or os.environ.get("RAY_ADDRESS", "")
        with runtime.without_sigterm_handler():
            if is_embedded := address in ("", "local"):
                blocked = *STOP_SIGNALS, signal.SIGHUP
                embedded.start(hook, ray_init, preload=_PRELOADED, blocked=blocked)
            else:
                _join(address, ray_init)
        yield _embedded() if is_embedded else _joined()


def _joined() -> Cluster:
    return Cluster(runtime.dashboard_url(), runtime.missing_features(embedded=False))


def _join(address: str, ray_init: Mapping[str, Any]) -> Any:
    if address.startswith("ray://"):
        raise RaykeepError(
            f"RAY_ADDRESS={address} is for Ray Client, but the driver must run on the cluster, "
            "beside its run folder: use `ray job submit`"
        )
    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "/" not in host:
            # Ray would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _JOIN_TIMEOUT).close()
        return ray.init(**{"logging_level": logging.ERROR, **ray_init, "address": address})
    except (ValueError, OverflowError, OSError) as error:
        raise RaykeepError(f"cannot join Ray at RAY_ADDRESS={address}: {error}") from error


def _embedded() -> Cluster:
    """Describe the cluster that was just started, and have `ray.shutdown` kill its processes."""
    pids = embedded.process_ids()
    vitals: dict[str, int] = {name: pids[name] for name in ("gcs_server", "raylet") if name in pids}
    processes = [*map(psutil.Process, pids.values())]
    if "raylet" in pids:
        # Its agents would wait a minute for a dead GCS, and are not found below a dead raylet.
        processes += psutil.Process(pids["raylet"]).children()
    lacks = runtime.missing_features(embedded=True)
    cluster = Cluster(runtime.dashboard_url(), lacks, True, vitals, processes)
    embedded.on_shutdown(cluster.kill)
    return cluster
