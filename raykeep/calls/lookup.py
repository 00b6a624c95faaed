"""Finds a kept actor by name and kills one on purpose, also through Ray's own functions."""

from functools import cache, wraps
from typing import Any

import ray

from raykeep.calls import directory
from raykeep.util.log import ignoring


def get_actor(name: str) -> Any:
    """Return the handle of a kept actor, a group or a rank, in any process of the run's Ray job.

    Like `ray.get_actor`, it raises `ValueError` if there is none of that name.
    """
    if (handle := directory.ask(directory.Find(name))) is None:
        raise ValueError(f"this run has no kept actor named {name!r}")
    return handle


@cache
def extend_ray() -> None:
    """Have `ray.get_actor` and `ray.kill` know kept actors too, for code that cannot be edited."""
    rays_get_actor, rays_kill = ray.get_actor, ray.kill

    @wraps(rays_get_actor)
    def any_get_actor(name: str, namespace: str | None = None) -> Any:
        try:
            return rays_get_actor(name, namespace)
        except ValueError:
            if namespace in (None, ray.get_runtime_context().namespace):
                with ignoring(ValueError, directory.NoRun):
                    return get_actor(name)
            raise

    @wraps(rays_kill)
    def any_kill(actor: Any, *, no_restart: bool = True) -> None:
        if (label := getattr(actor, "_raykeep_label", None)) is None:
            rays_kill(actor, no_restart=no_restart)
            return
        with ignoring(directory.NoRun):  # which has ended all its actors
            directory.ask(directory.Kill(label, no_restart))

    vars(ray).update(get_actor=any_get_actor, kill=any_kill)
