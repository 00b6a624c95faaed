"""Asks the driver, from any process of its job, to create, find or kill a kept actor.

The driver owns them all, so that none dies with the process that asked for it.
"""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray

from raykeep import context
from raykeep.calls import scope
from raykeep.calls.serialization import pack, unpack
from raykeep.errors import RaykeepError
from raykeep.store.folder import WATCHDOG


class Create(NamedTuple):
    cls: type
    options: Mapping[str, Any]
    size: int  # of the group; 0 for a lone actor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    default_name: str | None = None


class Find(NamedTuple):
    name: str


class Kill(NamedTuple):
    label: str
    no_restart: bool


Request = Create | Find | Kill


class NoRun(RaykeepError):
    pass


def new_namespace() -> str:
    return f"{_namespace_prefix()}{uuid.uuid4().hex}"


def _namespace_prefix() -> str:
    return f"raykeep-{ray.get_runtime_context().get_job_id()}-"


def ask(request: Request, key: str | None = None) -> Any:
    """Return the driver's answer. A request whose `key` it has seen gets the same one again."""
    here = context.current()
    if here is not None and here.directory is not None:
        return here.directory(request)
    with scope.suspended():
        watchdog: Any = ray.get_actor(
            WATCHDOG, here.launch.namespace if here else _namespace_of_the_run()
        )
        packed, failed = ray.get(watchdog.ask_driver.remote(key or uuid.uuid4().hex, pack(request)))
    if failed:
        raise unpack(packed).cause
    return unpack(packed)


def _namespace_of_the_run() -> str:
    """Find the run of this process's job, from a plain actor or task."""
    named: Any = ray.util.list_named_actors(all_namespaces=True) if ray.is_initialized() else []
    found = [
        each["namespace"]
        for each in named
        if each["name"] == WATCHDOG and each["namespace"].startswith(_namespace_prefix())
    ]
    if len(found) != 1:
        raise NoRun(f"this Ray job has {len(found) or 'no'} `with raykeep.start(...)` under way")
    return str(found[0])
