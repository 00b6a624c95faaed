"""Puts a Ray worker under the probe of its node."""

from pathlib import Path

import ray

from raykeep._ray import runtime
from raykeep.context import Launch
from raykeep.probe.client import ProbeClient, ProbeConfig, ProcessInfo, Progress
from raykeep.probe.orphans import mark_descendants
from raykeep.probe.signals import record_signals
from raykeep.util.memory import Monitor


def attach(
    launch: Launch,
    name: str,
    pulse: Path,
    monitor: Monitor | None,
    *,
    call_timeout: float | None = None,
    progress: Progress = lambda: (None, False),
) -> ProbeClient:
    """Have this worker record its signals, and its node's probe watch it."""
    record_signals(launch.folder, pulse)
    worker = ray.get_runtime_context()
    mark_descendants(worker.get_worker_id())
    node = worker.get_node_id(), runtime.raylet_pid(), monitor
    config = ProbeConfig(str(launch.folder.path), launch.number, launch.namespace, *node)
    limits = call_timeout, launch.timeouts.stopped, launch.timeouts.overdue, launch.timeouts.stuck
    own = name, worker.get_worker_id(), str(pulse), runtime.stderr_path()
    secrets = [each for each in launch.secrets if len(each.value) < 1024][-50:]  # in one message
    info = ProcessInfo(*own, *limits)._replace(secrets=secrets)
    return ProbeClient(config, info, progress)
