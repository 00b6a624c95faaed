"""Connects a job to the Ray that its own `ray.init` would have given it."""

import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from raykeep.util.log import ignoring

# Ray takes these only for a cluster that it starts.
_OF_A_NEW_CLUSTER = "num_cpus", "num_gpus", "resources", "object_store_memory"
_CONNECT_SECONDS = 2.0


@contextmanager
def plain(ray_init: Mapping[str, Any]) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    ray.init(**ray_init)
    try:
        yield
    finally:
        ray.shutdown()


def for_raykeep(given: Mapping[str, Any], more: Mapping[str, str], *, nodes: int) -> dict[str, Any]:
    """Return the `ray_init` of `raykeep.start`. Every process of the job is to have `more`."""
    ray_init = {key: value for key, value in given.items() if value is not None}
    environment = {k: v for k, v in ray_init.pop("runtime_env", {}).items() if v is not None}
    environment["env_vars"] = {**environment.get("env_vars", {}), **more}
    os.environ.update(environment["env_vars"])  # as a trainer in an actor would have had them
    address = ray_init.get("address") or os.environ.get("RAY_ADDRESS")
    is_for_a_new_one = any(key in ray_init for key in _OF_A_NEW_CLUSTER)
    if not address and (nodes > 1 or (not is_for_a_new_one and _was_started())):
        address = ray_init["address"] = "auto"
    if address in (None, "", "local"):  # whose workers inherit them
        del environment["env_vars"]
    return ray_init | ({"runtime_env": environment} if environment else {})


def _was_started() -> bool:
    """Say whether `ray start` has left a cluster here, which a plain `ray.init()` would join."""
    top = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or tempfile.gettempdir()
    with ignoring(OSError, ValueError):
        host, _, port = Path(top, "ray", "ray_current_cluster").read_text().strip().rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        return True
    return False
