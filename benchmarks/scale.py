"""How the watchdog's work and a recovery grow with the number of actors, beside plain Ray actors.

python scripts/loopback_only.py python -m benchmarks.scale [SIZE ...]
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray

import raykeep
from raykeep.job.cluster import connected
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import incident_paths
from raykeep.store.nodes import read_reports
from raykeep.store.status import read_status

_IDLE_SECONDS = 20
_ROUNDS = 3


class Light:
    def __init__(self) -> None:
        self.calls = 0

    def pid(self) -> int:
        self.calls += 1
        return os.getpid()


class Kept(Light, raykeep.KeptActor): ...


def pids(actors: Any) -> list[int]:
    return list(ray.get([actor.pid.remote() for actor in actors]))


def cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def recovery(actors: Any, victims: slice) -> float:
    """From the kill until every actor has answered again."""
    doomed, started = pids(actors)[victims], time.perf_counter()
    for pid in doomed:
        os.kill(pid, signal.SIGKILL)
    while not set(doomed).isdisjoint(pids(actors)):
        pass
    pids(actors)  # a rank's peers may have answered once more before they were ended
    return time.perf_counter() - started


def detection(actors: Any, folder: Path) -> float:
    """From a kill until its incident is written."""
    doomed = pids(actors)[-1]
    known, started = len(incident_paths(RunFolder(folder))), time.perf_counter()
    os.kill(doomed, signal.SIGKILL)
    while len(incident_paths(RunFolder(folder))) == known:
        time.sleep(0.005)
    return time.perf_counter() - started


def median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(_ROUNDS))


def kept(size: int, *, group: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, raykeep.start(folder) as run:
        actors = Kept.group(size) if group else [Kept.remote() for _ in range(size)]
        steps = run.steps(20, progress=False)
        started = time.perf_counter()
        for step in steps:
            if step == 19:
                break
            pids(actors)
        figures = {"step, ms": (time.perf_counter() - started) / 19 * 1000}
        listed = read_status(RunFolder(Path(folder)))["actors"]
        watchdog = psutil.Process(next(a["pid"] for a in listed if a["name"] == "watchdog"))
        figures["files"] = sum(path.is_file() for path in Path(folder).rglob("*"))

        (report,) = read_reports(RunFolder(Path(folder)), 1)
        idlers = {"watchdog": watchdog, "probe": psutil.Process(report.pid)}
        then = {name: cpu_seconds(process) for name, process in idlers.items()}
        time.sleep(_IDLE_SECONDS)
        for name, process in idlers.items():
            share = (cpu_seconds(process) - then[name]) / _IDLE_SECONDS
            figures[f"{name} idle, % of a core"] = share * 100
        before = cpu_seconds(watchdog)
        figures["one killed, s"] = median(lambda: recovery(actors, slice(-1, None)))
        figures["watchdog in that, CPU s"] = (cpu_seconds(watchdog) - before) / _ROUNDS
        figures["death on record, s"] = median(lambda: detection(actors, Path(folder)))
        if not group:
            figures["all killed, s"] = median(lambda: recovery(actors, slice(None)))
    return figures


def plain(size: int) -> dict[str, float]:
    remote: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Light)
    actors = [remote.remote() for _ in range(size)]
    return {
        "one killed, s": median(lambda: recovery(actors, slice(-1, None))),
        "all killed, s": median(lambda: recovery(actors, slice(None))),
    }


def main(sizes: list[int]) -> None:
    kinds: dict[str, Callable[[int], dict[str, float]]] = {
        "plain Ray actors": plain,
        "lone kept actors": lambda size: kept(size, group=False),
        "one group": lambda size: kept(size, group=True),
    }
    with connected():
        for kind, measure in kinds.items():
            columns = [measure(size) for size in sizes]
            for figure in columns[0]:
                cells = " | ".join(f"{column[figure]:.3g}" for column in columns)
                growth = columns[-1][figure] / columns[0][figure]
                print(f"| {kind} | {figure} | {cells} | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [4, 40])
