"""A run folder of any size, written through the store without running anything."""

import json
import random
from dataclasses import replace

from raykeep.store import documents, memory_history, nodes
from raykeep.store.actor_records import ActorRecord, Enrolment, ProcessRecord
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.incidents import Incident, write_incident
from raykeep.store.lease import Lease
from raykeep.store.mark import Mark, write_mark
from raykeep.store.timings import SaveHistory, SaveStats

GIB, START, STEP_SECONDS = 1 << 30, 1.79e9, 5.0
METRICS = "loss", "kl", "grad_norm", "entropy", "clipped", "length", "learning_rate"


class MadeRun:
    def __init__(self, path, *, actors=2, state="finished", config=None, run_id=""):
        self.folder = folder = RunFolder(path)
        for each in (folder.watch(1).path, folder.memory_histories):
            each.mkdir(parents=True)
        self._lease = Lease.for_driver(folder)
        self._random = random.Random(0)
        self.step = self.deaths = 0
        self.start = START  # of its first step
        documents.write(
            folder.info, RunInfo(1, state, 1, steps=200_000, config=config or {}, id=run_id)
        )
        self.names = [f"role{n // 8}/{n % 8}" for n in range(actors)]
        for n, name in enumerate(self.names):
            enrolment = Enrolment(group=name.partition("/")[0], rank=n % 8, size=8)
            where = {"pid": n + 1, "worker_id": f"{n:x}", "node_id": f"{n // 8}"}
            process = ProcessRecord(incarnation=0, ready_at=1.0, **where)
            record = ActorRecord(name, f"{n:032x}", enrolment, process)
            documents.write(folder.watch(1).record(name), record)

    def add_steps(self, count, **values):
        with self.folder.metrics.open("a") as metrics, self.folder.step_times.open("a") as times:
            for step in range(self.step, self.step + count):
                noise = {name: self._random.random() for name in METRICS}
                row = {"step": step, "reward": step / 1e5, **noise, **values}
                began = self.start + step * STEP_SECONDS
                when = {"launch": 1, "step": step, "began": began, "ended": began + STEP_SECONDS}
                print(json.dumps(row), file=metrics)
                print(json.dumps({"version": 1, **when}), file=times)
            self.step, size = self.step + count, metrics.tell()
        write_mark(self.folder, self._lease, Mark(self.step, {}, [], {}, [], size), b"")

    def add_incident(self, after, seconds=10.0, **fields):
        told = "in train", "killed", "killed by SIGKILL", ["the wait status says SIGKILL"], "look"
        step, name = int(after / STEP_SECONDS), self.names[self.deaths % len(self.names)]
        incident = Incident(name, 1, self.deaths, START + after, step, 1, *told)
        closed = {"seconds_lost": seconds, "closed_at": START + after + seconds}
        done = {"outcome": "recovered", "done": "restored it; no step lost"}
        write_incident(self.folder, replace(incident, **closed | done | fields))
        self.deaths += 1

    def add_memory_and_saves(self):
        """As full as each of those files can be."""
        span, most = self.step * STEP_SECONDS, memory_history.RECENT + memory_history.OLDER
        for node in range((len(self.names) + 7) // 8):
            names, host = self.names[node * 8 : node * 8 + 8], f"node-{node}"
            rows = [
                (
                    START + span * n / most,
                    300_000 + n * 100,
                    {name: self._random.randrange(30_000, 40_000) for name in names},
                )
                for n in range(most)
            ]
            history = memory_history.MemoryHistory(host, 512 * GIB, 486 * GIB, rows)
            documents.write(memory_history.history_path(self.folder, 1, str(node)), history)
            memory = {"limit": 512 * GIB, "used": 340 * GIB, "room": 146 * GIB}
            memory |= {"ray_threshold": 486 * GIB, "source": "machine"}
            seen = {
                name: nodes.ProcessSample(f"{node * 8 + n:x}", 1, 35 * GIB, 1)
                for n, name in enumerate(names)
            }
            report = nodes.NodeReport(str(node), host, 1, START + span, {"memory": memory}, seen)
            (path := self.folder.watch(1).report(str(node))).parent.mkdir(parents=True)
            documents.write(path, report)
            saves = [
                SaveStats(
                    START + span * n / 50, self.step * n // 50, n, 9.0, 0.1, 80 * GIB, GIB, GIB
                )
                for n in range(50)
            ]
            (path := self.folder.actor(f"role{node}").history.saves).parent.mkdir(parents=True)
            documents.write(path, SaveHistory(f"role{node}", saves, 50, 5.0))
