"""Reads what Ray's GCS knows of actors, workers and nodes.

It reads the tables directly, since the public state API needs the dashboard, which a cluster may
run without.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

from raykeep._ray import private
from raykeep.errors import RaykeepError


@dataclass(frozen=True)
class ActorEntry:
    """One row of Ray's actor table."""

    actor_id: str
    restarts: int
    worker_id: str
    earlier_worker_ids: list[str]  # of the last few incarnations, oldest first, if Ray tells
    final_error: str | None  # set once Ray will not restart it
    is_unplaced: bool  # Ray is looking for a node, or starting a worker
    placement_group: str | None
    name: str = ""  # or else its class's
    namespace: str = ""

    def worker_of(self, incarnation: int) -> str | None:
        """Return the worker id of that incarnation, if Ray still has it."""
        back = self.restarts - incarnation
        if back == 0:
            return self.worker_id or None
        return self.earlier_worker_ids[-back] if back <= len(self.earlier_worker_ids) else None


@dataclass(frozen=True)
class WorkerExit:
    exit_type: str
    detail: str
    time: float
    pid: int


def accessor() -> Any:
    state = private.STATE.require()
    if hasattr(state, "_connect_and_get_accessor"):
        return state._connect_and_get_accessor()
    state._check_connected()
    return state.global_state_accessor


def require_actor_table() -> None:
    """Refuse, at the start of a run, a Ray on which no death would be seen."""
    try:
        actors_of_this_job()
        actor(ray.ActorID.from_random().hex())
        _actor_entry(b"")
    except (AttributeError, TypeError) as error:
        raise RaykeepError(f"{private.ACTOR_TABLE.lack()} ({error})") from error


def _actor_entry(row: bytes) -> ActorEntry:
    table = private.ACTOR_TABLE.require()
    data, final_error = table.FromString(row), None
    if data.state == table.DEAD:
        which = data.death_cause.WhichOneof("context")
        context = getattr(data.death_cause, which) if which else None
        final_error = getattr(context, "error_message", "") or "Ray gives no reason"
    earlier = [each.worker_id.hex() for each in getattr(data, "previous_incarnations", ())]
    group = data.placement_group_id
    return ActorEntry(
        data.actor_id.hex(),
        data.num_restarts,
        data.address.worker_id.hex(),
        earlier,
        final_error,
        is_unplaced=data.state in (table.PENDING_CREATION, table.RESTARTING),
        placement_group=group.hex() if group.strip(b"\xff") else None,
        name=data.name or data.class_name,
        namespace=data.ray_namespace,
    )


def actors_of_this_job() -> dict[str, ActorEntry]:
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    entries = map(_actor_entry, accessor().get_actor_table(job, None))
    return {entry.actor_id: entry for entry in entries}


def actor(actor_id: str) -> ActorEntry | None:
    row = accessor().get_actor_info(ray.ActorID.from_hex(actor_id))
    return _actor_entry(row) if row else None


def _worker(worker_id: str) -> Any:
    if private.lacking([private.WORKER_TABLE, private.WORKER_INFO, private.EXIT_TYPES]):
        return None
    row = accessor().get_worker_info(ray.WorkerID(bytes.fromhex(worker_id)))
    return private.WORKER_TABLE.require().FromString(row) if row else None


def node_of(worker_id: str) -> str | None:
    if (data := _worker(worker_id)) is None:
        return None
    address = data.worker_address
    node_id: bytes = getattr(address, "node_id", None) or getattr(address, "raylet_id", b"")
    return node_id.hex() or None


def _label(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def node_labels() -> dict[str, str]:
    """Return each node's host name and address, which unlike its id outlast a restart of Ray."""
    return {node["NodeID"]: _label(node) for node in ray.nodes()}


def node_label(node_id: str) -> str:
    return node_labels().get(node_id, node_id[:8])


def node_death(node_id: str) -> str | None:
    """Return Ray's reason for a node's death, or None while the node is alive."""
    for node in ray.nodes():
        if node["NodeID"] == node_id and not node["Alive"]:
            reason = node.get("DeathReasonMessage") or "no reason"
            return f"Ray declared the node {_label(node)} dead: {reason}"
    return None


def node_resources(*, free: bool) -> dict[str, dict[str, float]]:
    """Return each living node's resources: all of them, or only the `free` ones."""
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    available = private.FREE_RESOURCES.find() if free else None
    amounts = available() if available else alive
    return {node: dict(amounts.get(node, {})) for node in alive}


def cluster_may_grow() -> bool:
    """Say whether an autoscaler could add nodes, or Ray does not tell."""
    if (cluster_config := private.CLUSTER_CONFIG.find()) is None:
        return True
    config = cluster_config()
    return config is not None and any(group.max_count != 0 for group in config.node_group_configs)


def most_resources() -> dict[str, float]:
    """Return the resources of all the nodes that an autoscaler may run, which may be infinite."""
    cluster_config, totals = private.CLUSTER_CONFIG.find(), defaultdict[str, float](float)
    for group in getattr(cluster_config and cluster_config(), "node_group_configs", ()):
        for name, amount in group.resources.items():
            if amount and group.max_count:
                totals[name] += amount * (math.inf if group.max_count < 0 else group.max_count)
    return totals


def _table_of(placement_group: str) -> dict[str, Any]:
    group = PlacementGroup(ray.PlacementGroupID.from_hex(placement_group))
    return placement_group_table(group) or {}


def is_placed(placement_group: str) -> bool:
    return _table_of(placement_group).get("state") == "CREATED"


def bundles_on(placement_group: str, node_id: str) -> list[dict[str, float]]:
    table = _table_of(placement_group)
    nodes = table.get("bundles_to_node_id", {})
    return [table["bundles"][index] for index, node in nodes.items() if node == node_id]


def has_a_pending_placement_group() -> bool:
    states = (each["state"] for each in placement_group_table().values())
    return any(state in ("PENDING", "RESCHEDULING") for state in states)


def worker_exit(worker_id: str) -> WorkerExit | None:
    """Return how a worker ended. None while Ray holds it to be alive, or has forgotten it."""
    if (data := _worker(worker_id)) is None or data.is_alive:
        return None
    exit_type = private.EXIT_TYPES.require().Name(data.exit_type)
    return WorkerExit(exit_type, data.exit_detail, data.end_time_ms / 1000, data.pid)
