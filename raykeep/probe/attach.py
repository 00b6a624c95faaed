"""For a Ray worker: joins the probe of its node."""

import os
from contextlib import suppress
from pathlib import Path

import ray

from raykeep._ray import private
from raykeep.memory import Monitor
from raykeep.probe.client import ProbeClient, ProbeConfig, ProcessInfo
from raykeep.probe.signals import record_signals
from raykeep.store.folder import RunFolder
from raykeep.timeouts import Timeouts

_DEFAULTS = {
    "memory_usage_threshold": 0.95,
    "min_memory_free_bytes": -1,
    "memory_monitor_refresh_ms": 250,
}


def rays_monitor() -> Monitor | None:
    """A worker has its raylet's environment. The cluster's own config overrides that."""
    settings = {name: float(os.environ.get(f"RAY_{name}", v)) for name, v in _DEFAULTS.items()}
    with suppress(Exception):
        config = private.SYSTEM_CONFIG.require()()
        settings |= {k: float(v) for k, v in config.items() if k in settings}
    if not settings["memory_monitor_refresh_ms"]:
        return None
    return Monitor(settings["memory_usage_threshold"], int(settings["min_memory_free_bytes"]))


def join(
    folder: RunFolder,
    launch: int,
    namespace: str,
    name: str,
    pulse: Path,
    monitor: Monitor | None,
    timeouts: Timeouts,
    call_timeout: float | None = None,
) -> ProbeClient:
    record_signals(folder, pulse)
    context = ray.get_runtime_context()
    config = ProbeConfig(
        str(folder.path), launch, namespace, context.get_node_id(), _raylet(), monitor
    )
    stderr = path() if (path := private.STDERR_PATH.find()) else ""
    limits = call_timeout, timeouts.stopped, timeouts.overdue
    return ProbeClient(
        config, ProcessInfo(name, context.get_worker_id(), str(pulse), stderr, *limits)
    )


def _raylet() -> int:
    return int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
