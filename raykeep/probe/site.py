"""For a Ray worker: joins the probe of its node."""

import os
from contextlib import suppress
from pathlib import Path

import ray
from ray._private import worker
from ray._private.state import state

from raykeep.memory import Monitor
from raykeep.probe.link import Introduction, Link, Site
from raykeep.probe.signals import record_signals
from raykeep.store.folder import RunFolder

_DEFAULTS = {
    "memory_usage_threshold": 0.95,
    "min_memory_free_bytes": -1,
    "memory_monitor_refresh_ms": 250,
}


def rays_monitor() -> Monitor | None:
    """A worker has its raylet's environment. The cluster's own config overrides that."""
    settings = {name: float(os.environ.get(f"RAY_{name}", v)) for name, v in _DEFAULTS.items()}
    with suppress(Exception):
        settings |= {k: float(v) for k, v in state.get_system_config().items() if k in settings}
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
    call_timeout: float | None = None,
) -> Link:
    record_signals(folder, pulse)
    context = ray.get_runtime_context()
    site = Site(str(folder.path), launch, namespace, context.get_node_id(), _raylet(), monitor)
    stderr = worker.global_worker.get_err_file_path()
    return Link(site, Introduction(name, context.get_worker_id(), str(pulse), stderr, call_timeout))


def _raylet() -> int:
    return int(os.environ.get("RAY_RAYLET_PID") or os.getppid())
