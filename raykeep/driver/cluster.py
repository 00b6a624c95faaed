"""Joins a Ray cluster, or starts one that keeps to this machine."""

import inspect
import logging
import os
import signal
import site
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import ray

from raykeep._ray import private, worker
from raykeep._ray.worker import PRELOAD_VARIABLE, WORKER_VARIABLE
from raykeep.errors import RaykeepError
from raykeep.store.actor_records import STOP_SIGNALS

_JOIN_TIMEOUT = 20.0
# And so Ray. Not NumPy or torch, which fix their number of threads when they are imported.
_PRELOADED = "raykeep.watchdog.service"
_DEFAULTS = {
    PRELOAD_VARIABLE: _PRELOADED,
    # Ray's own limits let its GCS grow by hundreds of MiB. Its dashboard lists no more than these.
    "RAY_task_events_max_num_task_in_gcs": "10000",
    "RAY_task_events_max_dropped_task_attempts_tracked_per_job_in_gcs": "10000",
}


@dataclass(frozen=True)
class Cluster:
    dashboard: str | None = None
    lacks: list[str] = field(default_factory=list)  # what raykeep cannot do on this release of Ray
    is_embedded: bool = False
    # Of an embedded one:
    vitals: dict[str, int] = field(default_factory=dict)
    processes: list[psutil.Process] = field(default_factory=list)

    def kill(self) -> None:
        everyone = list(self.processes)
        for each in self.processes:
            with suppress(psutil.Error):
                each.suspend()  # so that it starts no more
                everyone += each.children(recursive=True)
        for each in everyone:
            with suppress(psutil.Error):
                each.kill()

    def death(self) -> tuple[str, str] | None:
        """The process without which it cannot go on, if one has ended, and how it did."""
        for name, pid in self.vitals.items():
            with suppress(ChildProcessError):
                if end := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    how = f"exited with code {end.si_status}"
                    if end.si_code != os.CLD_EXITED:
                        how = f"was ended by {signal.Signals(end.si_status).name}"
                    return name, f"its {name}, process {pid}, {how}"
        return None


@contextmanager
def connected(hook: str | None = None, *, dashboard: bool = True) -> Iterator[Cluster]:
    """A connection that was there before is left as it is.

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
        address = os.environ.get("RAY_ADDRESS", "")
        embedded = address in ("", "local")
        # Ray's own handlers would exit in the middle of a step.
        with private.SIGTERM_HANDLER.replaced(lambda _: lambda handler: None):
            _start(hook, dashboard) if embedded else _join(address)
        yield _take_charge() if embedded else _joined()


def _joined() -> Cluster:
    return Cluster(_dashboard(), private.lacking(private.OF_ANY_CLUSTER))


def _dashboard() -> str | None:
    url = getattr(private.NODE.find(), "webui_url", None)
    return (url if "://" in url else f"http://{url}") if url else None


def _join(address: str) -> Any:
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
        return ray.init(address=address, logging_level=logging.ERROR)
    except (ValueError, OverflowError, OSError) as error:
        raise RaykeepError(f"cannot join Ray at RAY_ADDRESS={address}: {error}") from error


def _start(hook: str | None, dashboard: bool) -> Any:
    # Outside "cluster mode" Ray binds to loopback, and aims no socket outward to learn its address.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    variables |= {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
    options: dict[str, Any] = {}
    if private.DASHBOARD_HOOK.find():
        options["proxy_server_url"] = hook
    if not dashboard or not private.START_DASHBOARD.find():
        options["include_dashboard"] = False
    with ExitStack() as stack:
        # Only raykeep's own worker unblocks the signals again, and only a kill ends the others.
        if private.START_RAYLET.find() and private.END_NODE.find():
            stack.enter_context(_blocked(*STOP_SIGNALS, signal.SIGHUP))
            stack.enter_context(private.START_RAYLET.replaced(_with_our_worker))
        stack.enter_context(_environment(variables))
        stack.enter_context(private.CLUSTER_MODE.replaced(lambda _: False))
        stack.enter_context(private.START_DASHBOARD.replaced(_without_metadata_requests))
        return ray.init(address="local", logging_level=logging.ERROR, **options)


def _without_metadata_requests(start_dashboard: Callable[..., Any]) -> Callable[..., Any]:
    """The dashboard asks the cloud metadata addresses where it runs, even with usage stats off,
    unless it finds a bootstrap config. So it alone gets a home that has one.
    """

    def start(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_dashboard).bind(*args, **kwargs)
        (home := Path(given.arguments["session_dir"], "dashboard-home")).mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / ".ray").symlink_to(Path.home() / ".ray")
        with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            return start_dashboard(*args, **kwargs)

    return start


def _with_our_worker(start_raylet: Callable[..., Any]) -> Callable[..., Any]:
    def start(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **kwargs)
        rays_worker = given.arguments["worker_path"]
        given.arguments["worker_path"] = worker.__file__
        with _environment({WORKER_VARIABLE: rays_worker}):
            return start_raylet(*given.args, **given.kwargs)

    return start


@contextmanager
def _blocked(*numbers: int) -> Iterator[None]:
    """Ray's processes inherit the mask, so a signal to the whole job leaves them to the driver."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take_charge() -> Cluster:
    """Has Ray's shutdown kill its processes, since they cannot be asked to end."""
    lacks = private.lacking([*private.OF_ANY_CLUSTER, *private.OF_AN_EMBEDDED_CLUSTER])
    known = private.NODE_PROCESSES.find() or {}
    own = {name: each[0].process.pid for name, each in known.items()}
    vitals = {name: own[name] for name in ("gcs_server", "raylet") if name in own}
    processes = [*map(psutil.Process, own.values())]
    if "raylet" in own:
        # Its agents would wait a minute for a dead GCS, and are not found below a dead raylet.
        processes += psutil.Process(own["raylet"]).children()
    cluster = Cluster(_dashboard(), lacks, is_embedded=True, vitals=vitals, processes=processes)
    if (node := private.NODE.find()) and private.END_NODE.find():
        reap = node.kill_all_processes

        def kill_all(**_: Any) -> None:
            cluster.kill()
            reap(check_alive=False)

        node.kill_all_processes = kill_all
    return cluster


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
