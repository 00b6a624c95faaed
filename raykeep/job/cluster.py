"""Joins a Ray cluster, or starts one that keeps to this machine."""

import inspect
import logging
import os
import signal
import site
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services, utils, worker

from raykeep.errors import RaykeepError
from raykeep.job.ray_worker import PRELOAD_VARIABLE
from raykeep.store.processes import STOP_SIGNALS

_JOIN_PATIENCE = 20.0
# And so Ray. Not NumPy or torch, which fix their number of threads when they are imported.
_PRELOADED = "raykeep.watch.watchdog"
_DEFAULTS = {
    PRELOAD_VARIABLE: _PRELOADED,
    # Ray's own limits let its GCS grow by hundreds of MiB. Its dashboard lists no more than these.
    "RAY_task_events_max_num_task_in_gcs": "10000",
    "RAY_task_events_max_dropped_task_attempts_tracked_per_job_in_gcs": "10000",
}
_HOOK = "proxy_server_url"  # experimental, so it may go


@dataclass(frozen=True)
class Cluster:
    dashboard: str | None = None
    # Of an embedded one:
    is_hooked: bool = False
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
        yield Cluster(_dashboard())
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Ray's core replaces the handler, and ray.shutdown does not put it back.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(ray.shutdown)
        address = os.environ.get("RAY_ADDRESS", "")
        embedded = address in ("", "local")
        # Ray's own handlers would exit in the middle of a step.
        with patch.object(utils, "set_sigterm_handler", lambda handler: None):
            _start(hook, dashboard) if embedded else _join(address)
        yield _take_charge(worker._global_node) if embedded else Cluster(_dashboard())


def _dashboard() -> str | None:
    url = getattr(worker._global_node, "webui_url", None)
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
            socket.create_connection((host.strip("[]"), int(port)), _JOIN_PATIENCE).close()
        return ray.init(address=address, logging_level=logging.ERROR)
    except (ValueError, OverflowError, OSError) as error:
        raise RaykeepError(f"cannot join Ray at RAY_ADDRESS={address}: {error}") from error


def _start(hook: str | None, dashboard: bool) -> Any:
    # Outside "cluster mode" Ray binds to loopback, and aims no socket outward to learn its address.
    private = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    private |= {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
    start_dashboard = services.start_api_server

    def start_dashboard_quietly(*args: Any, **kwargs: Any) -> Any:
        # The dashboard asks the cloud metadata addresses where it runs, even with usage stats
        # off, unless it finds this file. So it alone gets a home that has one.
        given = inspect.signature(start_dashboard).bind(*args, **kwargs)
        (home := Path(given.arguments["session_dir"], "dashboard-home")).mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / ".ray").symlink_to(Path.home() / ".ray")
        with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            return start_dashboard(*args, **kwargs)

    start_raylet = services.start_raylet

    def start_raylet_with_our_worker(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*args, **kwargs)
        given.arguments["worker_path"] = str(Path(__file__).with_name("ray_worker.py"))
        return start_raylet(*given.args, **given.kwargs)

    with (
        _blocked(*STOP_SIGNALS, signal.SIGHUP),
        patch.object(services, "start_raylet", start_raylet_with_our_worker),
        _environment(private),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(services, "start_api_server", start_dashboard_quietly),
    ):
        options: dict[str, Any] = {_HOOK: hook} if _takes_a_hook() else {}
        options |= {} if dashboard else {"include_dashboard": False}
        return ray.init(address="local", logging_level=logging.ERROR, **options)


def _takes_a_hook() -> bool:
    return _HOOK in inspect.signature(ray.init).parameters


@contextmanager
def _blocked(*numbers: int) -> Iterator[None]:
    """Ray's processes inherit the mask, so a signal to the whole job leaves them to the driver."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _take_charge(node: Any) -> Cluster:
    """Has Ray's shutdown kill its processes, since they cannot be asked to end."""
    own = {name: each[0].process.pid for name, each in node.all_processes.items()}
    # Its agents would wait a minute for a dead GCS, and are no longer found below a dead raylet.
    processes = [*map(psutil.Process, own.values()), *psutil.Process(own["raylet"]).children()]
    vitals = {name: own[name] for name in ("gcs_server", "raylet")}
    cluster = Cluster(_dashboard(), _takes_a_hook(), vitals, processes)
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
