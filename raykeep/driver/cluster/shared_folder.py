"""Checks that every node of the cluster sees the same run folder as the driver."""

import uuid
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykeep.errors import RaykeepError
from raykeep.store.folder import RunFolder
from raykeep.util import disk

_TIMEOUT = 120.0


def require_shared(folder: RunFolder, scratch: Path) -> None:
    """Have each other node read a file that the driver wrote, and write one back."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if not nodes:
        return
    scratch.mkdir()
    (scratch / "question").write_text(token := uuid.uuid4().hex)

    def answer(path: str, node: str) -> str | None:  # sent by value: it needs no raykeep there
        try:
            with open(f"{path}/question") as question, open(f"{path}/{node}", "w") as reply:
                reply.write(question.read())
        except FileNotFoundError:
            return "does not see it"
        except OSError as error:
            return f"cannot use it: {error.strerror}"
        return None

    ask: Any = ray.remote(num_cpus=0, max_retries=0)(answer)
    refs = {
        node["NodeID"]: ask.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(str(scratch), node["NodeID"])
        for node in nodes
    }
    ray.wait(list(refs.values()), num_returns=len(refs), timeout=_TIMEOUT)
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    problems = [
        f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {problem}"
        for node in nodes
        if node["NodeID"] in alive
        and (problem := _problem(refs[node["NodeID"]], scratch / node["NodeID"], token))
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise RaykeepError(
            f"every node must see the run folder {folder.path}, but "
            f"{'; '.join(problems[:5])}{more}. Put it on a shared file system that has the same "
            "path on each node"
        )


def _problem(ref: Any, reply: Path, token: str) -> str | None:
    try:
        problem: str | None = ray.get(ref, timeout=0.1)
    except RayError as error:
        return f"could not be asked ({type(error).__name__})"
    if problem is None and not (disk.exists(reply) and reply.read_text() == token):
        return "writes to a copy of its own"
    return problem
