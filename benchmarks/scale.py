"""How the watchdog's work and a recovery grow with the number of actors, beside plain Ray actors.

python scripts/loopback_only.py python -m benchmarks.scale [--groups]
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray

import raykeep
from raykeep._ray.log_filter import without_rays_death_messages
from raykeep.driver.cluster.connection import connected
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths
from raykeep.store.nodes import read_reports

_IDLE_SECONDS = 20
_STEPS = 20
_ROUNDS, _GROUP_ROUNDS = 3, 1
Figures = dict[str, float]


class Light:
    def pid(self) -> int:
        return os.getpid()

    def join(self, path: str, rank: int, size: int) -> None:
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)


class Kept(Light, raykeep.KeptActor): ...


def pids(actors: Any) -> list[int]:
    return list(ray.get([actor.pid.remote() for actor in actors]))


def cpu_seconds(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def idle_shares(processes: dict[str, int]) -> Figures:
    before = {name: cpu_seconds(pid) for name, pid in processes.items()}
    time.sleep(_IDLE_SECONDS)
    return {
        f"{name} idle, % of a core": (cpu_seconds(pid) - before[name]) / _IDLE_SECONDS * 100
        for name, pid in processes.items()
    }


def recovery(actors: Any, victims: slice, meanwhile: Callable[[], object] = int) -> float:
    """From the kill until every actor has answered again."""
    doomed, started = pids(actors)[victims], time.perf_counter()
    for pid in doomed:
        os.kill(pid, signal.SIGKILL)
    meanwhile()
    while not set(doomed).isdisjoint(pids(actors)):
        pass
    pids(actors)  # a rank's peers may have answered once more before they were ended
    return time.perf_counter() - started


def medians(measure: Callable[[], Figures], count: int = _ROUNDS) -> Figures:
    rounds = [measure() for _ in range(count)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def one_kill(actors: Any, folder: RunFolder, watchdog: int) -> Figures:
    figures, known, cpu = {}, len(incident_paths(folder)), cpu_seconds(watchdog)

    def until_on_record() -> None:
        started = time.perf_counter()
        while len(incident_paths(folder)) == known:
            time.sleep(0.005)
        figures["a death is on record, s"] = time.perf_counter() - started

    figures["one killed, s"] = recovery(actors, slice(-1, None), until_on_record)
    return figures | {"watchdog in that, CPU s": cpu_seconds(watchdog) - cpu}


def kept(size: int, *, group: bool) -> Figures:
    with tempfile.TemporaryDirectory() as path, raykeep.start(path) as run:
        folder = RunFolder(Path(path))
        actors = Kept.group(size) if group else [Kept.remote() for _ in range(size)]
        ends = []
        for _ in run.steps(_STEPS, progress=False):
            ends.append(time.perf_counter())
            pids(actors)
        figures = {"a step of one call each, ms": (ends[-1] - ends[0]) / (_STEPS - 1) * 1000}
        figures["files"] = sum(each.is_file() for each in folder.path.rglob("*"))
        (report,) = read_reports(folder, 1)
        watchdog = report.actors["watchdog"].pid
        figures |= idle_shares({"watchdog": watchdog, "probe": report.pid})
        figures |= medians(
            lambda: one_kill(actors, folder, watchdog), _GROUP_ROUNDS if group else _ROUNDS
        )
        if not group:
            figures["all killed, s"] = recovery(actors, slice(None))
    return figures


def plain(size: int) -> Figures:
    remote: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Light)
    actors = [remote.remote() for _ in range(size)]
    figures = idle_shares({"an actor": pids(actors)[0]})
    figures |= medians(lambda: {"one killed, s": recovery(actors, slice(-1, None))})
    return figures | {"all killed, s": recovery(actors, slice(None))}


def plain_group(size: int) -> Figures:
    """The least that a group's recovery takes: new processes, torch and a new process group."""
    remote: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Light)
    actors = [remote.remote() for _ in range(size)]

    def join() -> None:
        with tempfile.TemporaryDirectory() as path:
            ray.get([each.join.remote(f"{path}/store", n, size) for n, each in enumerate(actors)])

    join()
    return medians(lambda: {"all killed, s": recovery(actors, slice(None), join)}, _GROUP_ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--groups", action="store_true", help="of ranks, and not lone actors")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 40])
    arguments = parser.parse_args()
    sizes, group = arguments.sizes, arguments.groups
    kinds: dict[str, Callable[[int], Figures]] = {
        "plain": plain_group if group else plain,
        "kept": lambda size: kept(size, group=group),
    }
    with without_rays_death_messages(), connected():
        for kind, measure in kinds.items():
            columns = [measure(size) for size in sizes]
            for figure in columns[0]:
                cells = " | ".join(f"{column[figure]:.3g}" for column in columns)
                growth = columns[-1][figure] / max(columns[0][figure], 1e-9)
                print(f"| {kind} | {figure} | {cells} | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    main()
