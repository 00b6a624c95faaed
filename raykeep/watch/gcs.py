"""What Ray's control store knows of actors, workers and nodes.

Read directly: the public state API needs the dashboard, which a cluster may run without.
"""

from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import state
from ray.core.generated import common_pb2, gcs_pb2


@dataclass(frozen=True)
class ActorEntry:
    restarts: int
    worker_id: str
    earlier_worker_ids: list[str]  # of the last few incarnations, oldest first
    final_error: str | None  # set once Ray will not restart it
    is_unplaced: bool  # Ray is looking for a node, or starting a worker
    placement_group: str | None

    def worker_of(self, incarnation: int) -> str | None:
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


def _actor_entry(data: Any) -> ActorEntry:
    final_error = None
    if data.state == gcs_pb2.ActorTableData.DEAD:
        which = data.death_cause.WhichOneof("context")
        context = getattr(data.death_cause, which) if which else None
        final_error = getattr(context, "error_message", "") or "Ray gives no reason"
    earlier = [each.worker_id.hex() for each in data.previous_incarnations]
    table, group = gcs_pb2.ActorTableData, data.placement_group_id
    return ActorEntry(
        data.num_restarts,
        data.address.worker_id.hex(),
        earlier,
        final_error,
        is_unplaced=data.state in (table.PENDING_CREATION, table.RESTARTING),
        placement_group=group.hex() if group.strip(b"\xff") else None,
    )


def actors_of_this_job() -> dict[str, ActorEntry]:
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    rows = state._connect_and_get_accessor().get_actor_table(job, None)
    table = map(gcs_pb2.ActorTableData.FromString, rows)
    return {data.actor_id.hex(): _actor_entry(data) for data in table}


def actor(actor_id: str) -> ActorEntry | None:
    row = state._connect_and_get_accessor().get_actor_info(ray.ActorID.from_hex(actor_id))
    return _actor_entry(gcs_pb2.ActorTableData.FromString(row)) if row else None


def _worker(worker_id: str) -> Any:
    row = state._connect_and_get_accessor().get_worker_info(ray.WorkerID(bytes.fromhex(worker_id)))
    return gcs_pb2.WorkerTableData.FromString(row) if row else None


def node_of(worker_id: str) -> str | None:
    return data.worker_address.node_id.hex() if (data := _worker(worker_id)) else None


def node_death(node_id: str) -> str | None:
    """Ray's account of it. None while the node is alive."""
    for node in ray.nodes():
        if node["NodeID"] == node_id and not node["Alive"]:
            where = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            return (
                f"Ray declared the node {where} dead: {node['DeathReasonMessage'] or 'no reason'}"
            )
    return None


def node_resources(*, free: bool) -> dict[str, dict[str, float]]:
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    amounts = state.available_resources_per_node() if free else alive
    return {node: dict(amounts.get(node, {})) for node in alive}


def is_placed(placement_group: str) -> bool:
    table = state.placement_group_table(ray.PlacementGroupID.from_hex(placement_group))
    return bool(table and table["state"] == "CREATED")


def worker_exit(worker_id: str) -> WorkerExit | None:
    """None while Ray holds the worker to be alive, or has forgotten it."""
    if (data := _worker(worker_id)) is None or data.is_alive:
        return None
    exit_type = common_pb2.WorkerExitType.Name(data.exit_type)
    return WorkerExit(exit_type, data.exit_detail, data.end_time_ms / 1000, data.pid)
