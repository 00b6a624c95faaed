"""Lists the private and experimental parts of Ray in use, and what is lost without each.

They are looked up by name when they are needed, never by Ray's version. So an old Ray that never
had a part and a new one that has dropped it are treated alike.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray

from raykeep.errors import RaykeepError
from raykeep.util.log import ignored


@dataclass(frozen=True)
class PrivateApi:
    path: str  # module:attribute.attribute
    loss: str  # ends the sentence "Ray lacks this, so ..."
    parameter: str | None = None  # that the function at `path` must take

    def find(self) -> Any:
        """Return the object, or None if this Ray lacks it."""
        try:
            found = pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError) as error:
            ignored(error)
            return None
        if self.parameter is None or self.parameter in inspect.signature(found).parameters:
            return found
        return None

    def require(self) -> Any:
        if (found := self.find()) is None:
            raise RaykeepError(self.lack())
        return found

    def replaced(self, replacement: Callable[[Any], Any]) -> AbstractContextManager[Any]:
        """Patch in `replacement(original)` for a `with` block, if this Ray has the original."""
        if (original := self.find()) is None:
            return nullcontext()
        module, _, attributes = self.path.partition(":")
        owner, _, name = attributes.rpartition(".")
        return patch.object(pkgutil.resolve_name(f"{module}:{owner}"), name, replacement(original))

    def wrapped(self, around: Callable[..., Any]) -> AbstractContextManager[Any]:
        """Have each call of this function be `around(original, ...)`, for a `with` block."""
        return self.replaced(lambda original: lambda *args, **kw: around(original, *args, **kw))

    def lack(self) -> str:
        """Return a sentence that names this part and what is lost without it."""
        name = self.path.replace(":", ".") + (f"({self.parameter}=)" if self.parameter else "")
        return f"Ray {ray.__version__} lacks {name}, so {self.loss}"


def lacking(parts: Iterable[PrivateApi]) -> list[str]:
    """Return a sentence for each feature that is lost, of those that need these parts."""
    return list({part.loss: part.lack() for part in parts if part.find() is None}.values())


_NO_WATCHDOG = "raykeep cannot see an actor die. It is tested with Ray 2.43 to 2.61"
STATE = PrivateApi("ray._private.state:state", _NO_WATCHDOG)
ACTOR_TABLE = PrivateApi("ray.core.generated.gcs_pb2:ActorTableData", _NO_WATCHDOG)

_NO_EXITS = "a death is diagnosed without Ray's own account of it"
WORKER_TABLE = PrivateApi("ray.core.generated.gcs_pb2:WorkerTableData", _NO_EXITS)
WORKER_INFO = PrivateApi("ray._raylet:GlobalStateAccessor.get_worker_info", _NO_EXITS)
EXIT_TYPES = PrivateApi("ray.core.generated.common_pb2:WorkerExitType", _NO_EXITS)
STDERR_PATH = PrivateApi(
    "ray._private.worker:global_worker.get_err_file_path",
    "a death is diagnosed without the worker's last output",
)
SYSTEM_CONFIG = PrivateApi(
    f"{STATE.path}.get_system_config",
    "its memory monitor's settings are taken from the environment alone",
)
FREE_RESOURCES = PrivateApi(
    f"{STATE.path}.available_resources_per_node",
    "an actor may wait for a node with no notice, and beyond room_timeout",
)
CLUSTER_CONFIG = PrivateApi(
    f"{STATE.path}.get_cluster_config",
    "an actor that no node can hold waits for room_timeout, and is not refused at once",
)
DEDUPLICATORS = [
    PrivateApi(
        f"ray._private.ray_logging:{stream}_deduplicator.deduplicate",
        "its own messages about a death are shown beside raykeep's",
    )
    for stream in ("stdout", "stderr")
]
SIGTERM_HANDLER = PrivateApi(
    "ray._private.utils:set_sigterm_handler",
    "a SIGTERM while Ray starts may end the driver at once",
)
_NO_REPLIES = "a replay makes its calls to plain actors and tasks again"
SUBMIT_CALL = PrivateApi("ray.actor:ActorHandle._actor_method_call", _NO_REPLIES)
SUBMIT_TASK = PrivateApi("ray.remote_function:RemoteFunction._remote", _NO_REPLIES)
GET_OBJECTS = PrivateApi(
    "ray._private.worker:Worker.get_objects",
    "a call that dies after a plain actor has answered it asks that actor again",
)
DESERIALIZE = PrivateApi(
    "ray._private.worker:Worker.deserialize_objects",
    "a ref that the loop carries from step to step goes unnoticed",
)
OF_ANY_CLUSTER = [
    *(SUBMIT_CALL, SUBMIT_TASK, GET_OBJECTS, DESERIALIZE),
    *(WORKER_TABLE, WORKER_INFO, EXIT_TYPES, STDERR_PATH, SYSTEM_CONFIG),
    *(FREE_RESOURCES, CLUSTER_CONFIG, *DEDUPLICATORS, SIGTERM_HANDLER),
]

CLUSTER_MODE = PrivateApi(
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "the embedded cluster may listen on other addresses than loopback",
)
START_DASHBOARD = PrivateApi(
    "ray._private.services:start_api_server",
    "the embedded cluster has no dashboard, and Ray may ask a cloud's metadata address where it is",
    parameter="session_dir",
)
START_RAYLET = PrivateApi(
    "ray._private.services:start_raylet",
    "actors start more slowly, and a signal to the whole job ends Ray before the step is finished",
    parameter="worker_path",
)
NODE = PrivateApi(
    "ray._private.worker:_global_node", "the death of the embedded cluster is noticed late"
)
NODE_PROCESSES = PrivateApi(f"{NODE.path}.all_processes", NODE.loss)
END_NODE = PrivateApi("ray._private.node:Node.kill_all_processes", START_RAYLET.loss)
OF_AN_EMBEDDED_CLUSTER = [CLUSTER_MODE, START_DASHBOARD, START_RAYLET, NODE_PROCESSES, END_NODE]

# These speak up where they are used.
DASHBOARD_HOOK = PrivateApi(
    "ray:init", "its dashboard has no raykeep tab", parameter="proxy_server_url"
)
BUNDLE_LABELS = PrivateApi(
    "ray.util.placement_group:placement_group",
    "an actor cannot take the option label_selector",
    parameter="bundle_label_selector",
)
