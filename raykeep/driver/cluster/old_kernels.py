"""Has each worker start under a parent of raykeep's, on a joined cluster with an older kernel."""

import os
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep._ray import embedded, parent
from raykeep.driver.cluster.placement import Options
from raykeep.util.log import ignoring

_TIMEOUT = 30.0
_STARTUP = Path(parent.__file__).with_name("startup")


def workers_need_a_parent() -> bool:
    """Ask each node. A runtime environment slows each start, so a newer kernel is spared."""
    if embedded.is_running():  # whose own `worker.py` sees to it
        return False

    def is_needed() -> bool:
        return parent.is_needed()

    ask: Any = ray.remote(num_cpus=0, max_retries=0)(is_needed)
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    refs = [ask.options(scheduling_strategy=place).remote() for place in places]
    with ignoring(RayError):
        return any(ray.get(refs, timeout=_TIMEOUT))
    return True


def with_a_parent(options: Options) -> Options:
    """Return an actor's options with `_ray/startup` before the PYTHONPATH that it would have."""
    given = dict(options.get("runtime_env") or {})
    variables = given.get("env_vars") or {}
    inherited = ray.get_runtime_context().runtime_env.get("env_vars") or {}
    rest = (inherited | variables).get("PYTHONPATH", "${PYTHONPATH}")
    variables = variables | {"PYTHONPATH": f"{_STARTUP}{os.pathsep}{rest}"}
    return options | {"runtime_env": given | {"env_vars": variables}}
