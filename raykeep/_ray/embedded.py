"""Starts a Ray cluster that keeps to loopback and leaves stop signals to the driver."""

import inspect
import logging
import os
import site
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from raykeep._ray import private, worker
from raykeep._ray.worker import PRELOAD_VARIABLE, WORKER_VARIABLE
from raykeep.util.daemons import blocking

# Ray's own limits let its GCS grow by hundreds of MiB. Its dashboard lists no more than these.
_DEFAULTS = {
    "RAY_task_events_max_num_task_in_gcs": "10000",
    "RAY_task_events_max_dropped_task_attempts_tracked_per_job_in_gcs": "10000",
}
_OURS = "has_raykeeps_worker"  # an attribute of Ray's node, which ends with the connection


def process_ids() -> dict[str, int]:
    """Return the processes that `start` has started, by Ray's names for them."""
    known = private.NODE_PROCESSES.find() or {}
    return {name: each[0].process.pid for name, each in known.items()}


def is_running() -> bool:
    """Say whether this process is connected to a cluster whose workers `worker.py` starts."""
    return hasattr(private.NODE.find(), _OURS)


def on_shutdown(kill: Callable[[], None]) -> None:
    """Have `ray.shutdown` call `kill`, since processes that block SIGTERM cannot be asked."""
    if (node := private.NODE.find()) and private.END_NODE.find():
        reap = node.kill_all_processes

        def kill_all(**_: Any) -> None:
            kill()
            reap(check_alive=False)

        node.kill_all_processes = kill_all


def start(
    hook: str | None, given: Mapping[str, Any], *, preload: str, blocked: Iterable[int]
) -> None:
    """Start Ray and connect to it, with the `given` arguments of `ray.init`.

    The dashboard asks the server at `hook` first for each path. Workers are forked with the modules
    in `preload`, unless `RAYKEEP_PRELOAD` is set. Ray's other processes have `blocked` blocked.
    """
    # Outside "cluster mode" Ray binds to loopback, and aims no socket outward to learn its address.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    defaults = _DEFAULTS | {PRELOAD_VARIABLE: preload}
    variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    options: dict[str, Any] = {"logging_level": logging.ERROR, **given, "address": "local"}
    if private.DASHBOARD_HOOK.find():
        options["proxy_server_url"] = hook
    if not private.START_DASHBOARD.find():
        options["include_dashboard"] = False
    with ExitStack() as stack:
        # Only raykeep's own worker unblocks the signals again, and only a kill ends the others.
        if has_our_worker := private.START_RAYLET.find() and private.END_NODE.find():
            stack.enter_context(blocking(*blocked))
            stack.enter_context(private.START_RAYLET.wrapped(_with_our_worker))
        stack.enter_context(_environment(variables))
        stack.enter_context(private.CLUSTER_MODE.replaced(lambda _: False))
        stack.enter_context(private.START_DASHBOARD.wrapped(_without_metadata_requests))
        ray.init(**options)
    if has_our_worker and (node := private.NODE.find()):
        setattr(node, _OURS, True)


def _without_metadata_requests(start_dashboard: Any, *args: Any, **kwargs: Any) -> Any:
    """Give the dashboard a home folder of its own, which has a bootstrap config.

    Without one it asks the cloud metadata addresses where it runs, even with usage stats off.
    """
    given = inspect.signature(start_dashboard).bind(*args, **kwargs)
    (home := Path(given.arguments["session_dir"], "dashboard-home")).mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").symlink_to(Path.home() / ".ray")
    with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
        return start_dashboard(*args, **kwargs)


def _with_our_worker(start_raylet: Any, *args: Any, **kwargs: Any) -> Any:
    """Have the raylet start its workers through `worker.py`."""
    given = inspect.signature(start_raylet).bind(*args, **kwargs)
    rays_worker = given.arguments["worker_path"]
    given.arguments["worker_path"] = worker.__file__
    with _environment({WORKER_VARIABLE: rays_worker}):
        return start_raylet(*given.args, **given.kwargs)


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
