"""Joins a Ray cluster, or starts one that keeps to this machine."""

import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services

from raykeep.errors import RaykeepError

_JOIN_PATIENCE = 20.0


@contextmanager
def connected() -> Iterator[str | None]:
    """Yields the dashboard's address. A connection that was there before is left as it is."""
    if ray.is_initialized():
        yield None
        return
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # ray.init replaces the handler, and ray.shutdown does not put it back.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(ray.shutdown)
        address = os.environ.get("RAY_ADDRESS", "")
        context = _start(stack) if address in ("", "local") else _join(address)
        yield f"http://{context.dashboard_url}" if context.dashboard_url else None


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


def _start(stack: ExitStack) -> Any:
    # Outside "cluster mode" Ray binds to loopback, and aims no socket outward to learn its address.
    private = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raykeep-")))
    start_dashboard = services.start_api_server

    def start_dashboard_quietly(*args: Any, **kwargs: Any) -> Any:
        # The dashboard asks the cloud metadata addresses where it runs, even with usage stats
        # off, unless it finds this file. So it alone gets a home that has one.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / ".ray").symlink_to(Path.home() / ".ray")
        with _environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            return start_dashboard(*args, **kwargs)

    with (
        _environment(private),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(services, "start_api_server", start_dashboard_quietly),
    ):
        return ray.init(address="local", logging_level=logging.ERROR)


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
