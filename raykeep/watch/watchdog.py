"""The watchdog actor. Its state lies in the run folder, and each of its calls may be repeated."""

import os
import threading
import time
import traceback
from dataclasses import replace

import ray

from raykeep.store import documents
from raykeep.store.folder import WATCHDOG, RunFolder
from raykeep.store.incidents import Incident, incident_path, write_incident
from raykeep.store.processes import (
    PulseWriter,
    Watched,
    pulse_path,
    read_watched,
    sigterm_path,
    write_watched,
)
from raykeep.watch import gcs, policy
from raykeep.watch.deaths import investigate
from raykeep.watch.wait_status import ExitWatch

_POLL_SECONDS = 0.25
_DEATHS_OF_A_LOST_ACTOR = 3


class Watchdog:
    def __init__(self, folder: RunFolder, launch: int, namespace: str) -> None:
        self._folder = folder
        self._launch = launch
        self._namespace = namespace
        self._finished = False
        self._lock = threading.RLock()
        self._actors = {watched.name: watched for watched in read_watched(folder, launch)}
        self._exit_watches: dict[str, ExitWatch] = {}
        context = ray.get_runtime_context()
        self._node_id = context.get_node_id()
        worker_id = context.get_worker_id()
        PulseWriter(pulse_path(folder, launch, WATCHDOG, worker_id)).between_calls("")
        self.enrol(WATCHDOG, str(context.get_actor_id()), -1)
        self.admit(WATCHDOG, worker_id, os.getpid(), self._node_id)
        self.ready(WATCHDOG, worker_id, "read its state from the run folder")
        for watched in self._actors.values():
            self._watch_exit(watched)
        threading.Thread(target=self._poll, name="raykeep-watchdog", daemon=True).start()

    def enrol(self, name: str, actor_id: str, max_restarts: int) -> None:
        with self._lock:
            if name not in self._actors:
                self._actors[name] = Watched(name, actor_id, max_restarts)
                self._save(self._actors[name])

    def admit(self, name: str, worker_id: str, pid: int, node_id: str) -> Watched:
        """A new incarnation asks to start. The answer's `start_at` says when, unless `lost`."""
        with self._lock:
            watched = self._actors[name]
            entry = gcs.actor(watched.actor_id)
            if watched.worker_id != worker_id and entry and not gcs.worker_exit(worker_id):
                self._catch_up(watched, entry)
                watched.incarnation = entry.restarts
                watched.worker_id, watched.pid, watched.node_id = worker_id, pid, node_id
                watched.ready_at = watched.error = None
                self._watch_exit(watched)
                self._save(watched)
            return replace(watched)

    def ready(self, name: str, worker_id: str, done: str) -> None:
        """The incarnation is restored, which ends the incidents that led to it."""
        with self._lock:
            watched = self._actors[name]
            if watched.worker_id == worker_id and watched.deaths == watched.incarnation:
                self._close_incidents(watched, "recovered", done)
                watched.ready_at, watched.was_ever_ready = time.time(), True
                self._save(watched)

    def failed(self, name: str, worker_id: str, cause: str, error: str, final: bool) -> None:
        """The incarnation is about to exit, and says why."""
        with self._lock:
            watched = self._actors[name]
            if watched.worker_id == worker_id:
                watched.error, watched.error_cause, watched.error_is_final = error, cause, final
                self._save(watched)

    def finish(self) -> None:
        """Record the deaths so far. Those that follow are the driver's doing."""
        with self._lock:
            self.look()
            for watched in self._actors.values():
                self._close_incidents(watched, "unfinished", "the run ended before it was back")
            self._finished = True

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                self.look()
            except Exception:  # a full disk, say: what was not recorded is found again
                traceback.print_exc()
                time.sleep(5)

    def look(self) -> None:
        with self._lock:
            entries = gcs.actors_of_this_job()
            for watched in self._actors.values():
                if entry := entries.get(watched.actor_id):
                    self._catch_up(watched, entry)

    def _catch_up(self, watched: Watched, entry: gcs.ActorEntry) -> None:
        if self._finished:
            return
        while watched.deaths < entry.restarts:
            self._on_death(watched, entry.worker_of(watched.deaths), None)
        if entry.final_error is not None and watched.lost is None:
            self._on_death(
                watched, entry.worker_id, f"Ray will not restart it: {entry.final_error}"
            )

    def _on_death(self, watched: Watched, worker_id: str | None, refusal: str | None) -> None:
        if watched.lost is None:
            self._record(watched, worker_id, refusal)
        else:
            # A lost actor's process lives only to answer ActorLost. If it cannot, let Ray answer.
            watched.deaths += 1
            watched.deaths_since_lost += 1
            if watched.deaths_since_lost == _DEATHS_OF_A_LOST_ACTOR:
                ray.kill(ray.get_actor(watched.name, self._namespace))
        self._save(watched)
        if watched.worker_id is not None:
            pulse = pulse_path(self._folder, self._launch, watched.name, watched.worker_id)
            pulse.unlink(missing_ok=True)
            sigterm_path(pulse).unlink(missing_ok=True)

    def _record(self, watched: Watched, worker_id: str | None, refusal: str | None) -> None:
        watch = self._exit_watches.get(watched.name)
        found = investigate(self._folder, self._launch, watched, worker_id, watch)
        # An earlier watchdog may have written it, with more evidence, just before it was killed.
        incident = self._incident(watched, watched.deaths) or found.incident
        write_incident(self._folder, incident)
        watched.streak = policy.streak_after(found.death, watched.streak)
        decision = policy.after_death(
            found.death, watched.streak, watched.deaths, watched.max_restarts
        )
        watched.deaths += 1
        if watched.name == WATCHDOG:
            return
        if refusal is not None:
            decision = policy.GiveUp(refusal)
        if isinstance(decision, policy.Restart):
            watched.start_at = time.time() + decision.delay
        else:
            done = f"gave up: {decision.reason}"
            watched.lost, watched.lost_cause = replace(incident, done=done).report(), incident.cause
            self._close_incidents(watched, "lost", done)

    def _close_incidents(self, watched: Watched, outcome: str, done: str) -> None:
        """Each is charged the time up to the next, so that the times add up."""
        until = time.time()
        open_ones = []
        for incarnation in reversed(range(watched.deaths)):
            incident = self._incident(watched, incarnation)
            if incident is None or incident.outcome != "recovering":
                break
            seconds = round(incident.seconds_lost + max(0.0, until - incident.time), 3)
            open_ones.append(replace(incident, outcome=outcome, done=done, seconds_lost=seconds))
            until, outcome, done = incident.time, "died_again", "restarted it, and it died again"
        for incident in reversed(open_ones):
            write_incident(self._folder, incident)

    def _incident(self, watched: Watched, incarnation: int) -> Incident | None:
        path = incident_path(self._folder, self._launch, watched.name, incarnation)
        return documents.read(Incident, path)

    def _watch_exit(self, watched: Watched) -> None:
        if old := self._exit_watches.pop(watched.name, None):
            old.close()
        if watched.pid is not None and watched.node_id == self._node_id:
            self._exit_watches[watched.name] = ExitWatch(watched.pid)

    def _save(self, watched: Watched) -> None:
        write_watched(self._folder, self._launch, watched)
