"""Reads and sets what a connected process can reach only through Ray's private parts."""

import os
from contextlib import AbstractContextManager
from typing import Any

from ray.actor import ActorClass

from raykeep._ray import private
from raykeep.util.imported import imported
from raykeep.util.log import ignoring
from raykeep.util.memory import Monitor

_MONITOR_DEFAULTS = {
    "memory_usage_threshold": 0.95,
    "min_memory_free_bytes": -1,
    "memory_monitor_refresh_ms": 250,
}


def memory_monitor() -> Monitor | None:
    """Return the settings of Ray's memory monitor on this node, or None if it is off.

    A worker has its raylet's environment. The cluster's own config overrides that.
    """
    settings = {n: float(os.environ.get(f"RAY_{n}", v)) for n, v in _MONITOR_DEFAULTS.items()}
    with ignoring(Exception):
        config = private.SYSTEM_CONFIG.require()()
        settings |= {k: float(v) for k, v in config.items() if k in settings}
    if not settings["memory_monitor_refresh_ms"]:
        return None
    return Monitor(settings["memory_usage_threshold"], int(settings["min_memory_free_bytes"]))


def stderr_path() -> str:
    """Return the log file of this worker's standard error, or "" if Ray does not tell."""
    return path() if (path := private.STDERR_PATH.find()) else ""


def raylet_pid() -> int:
    return int(os.environ.get("RAY_RAYLET_PID") or os.getppid())


def actor_id(handle: Any) -> str:
    return str(handle._actor_id.hex())


def options_of(cls: Any) -> dict[str, Any]:
    """Return the options that `@ray.remote(...)` gave a class, if it is under that."""
    return dict(vars(cls)["_default_options"]) if isinstance(cls, ActorClass) else {}


def dashboard_url() -> str | None:
    url = getattr(private.NODE.find(), "webui_url", None)
    return (url if "://" in url else f"http://{url}") if url else None


def why_no_dashboard_tab() -> str | None:
    return None if private.DASHBOARD_HOOK.find() else private.DASHBOARD_HOOK.lack()


def require_label_selectors() -> None:
    private.BUNDLE_LABELS.require()


def missing_features(*, embedded: bool) -> list[str]:
    """Return a sentence for each thing that raykeep cannot do on this release of Ray."""
    more = private.OF_AN_EMBEDDED_CLUSTER if embedded else []
    return private.lacking([*private.OF_ANY_CLUSTER, *more])


def without_sigterm_handler() -> AbstractContextManager[Any]:
    """Keep `ray.init` from installing its handler, which would exit in the middle of a step."""
    return private.SIGTERM_HANDLER.replaced(lambda _: lambda handler: None)


def allow_blocking_calls() -> None:
    """Keeps Ray from warning of `ray.get` and `ray.wait` in an async actor."""
    os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")
    # An older Ray has no such setting, and warns once.
    if worker := imported("ray._private.worker"):
        vars(worker).update(
            blocking_get_inside_async_warned=True, blocking_wait_inside_async_warned=True
        )
