"""A whole job without Ray: the real commit, snapshots and resume over one in-process actor."""

import itertools
import pickle
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace

from ray.exceptions import RayTaskError

from raykeep.calls.messages import Header
from raykeep.context import Launch
from raykeep.driver.actors.actor_manager import ActorManager
from raykeep.driver.launch.claim import claimed
from raykeep.driver.launch.parts import LaunchParts
from raykeep.driver.steps.carried_refs import CarriedRefs
from raykeep.driver.steps.commit import StepCommitter
from raykeep.errors import Diverged
from raykeep.history.request import Request, write_request
from raykeep.history.settings import Settings
from raykeep.options import Divergence, Snapshots
from raykeep.rules.health import StepLog
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from tests.support.in_process import IDENTITY, ActorProcess, PlannedExit, write_spec


class _Actors(ActorManager):
    def __init__(self, job):
        super().__init__(job.launch, job.claim.mark, SimpleNamespace(size=1))
        self.roster.journalled = {IDENTITY.name: IDENTITY}
        self._messenger.call_timeouts[IDENTITY.name] = float("inf")
        self._messenger.ask = lambda actors, message, what: [
            job.call(message.method(), message) for _ in actors
        ]


class LocalJob(ExitStack):
    """One launch. Closing it is the death of the job. `tier` has the fast tier's settings."""

    def __init__(self, path, cls, *args, on_work=lambda is_recovery: None, tier=None, config=None):
        super().__init__()
        self.folder, self._on_work = RunFolder(path), on_work
        self.claim = self.enter_context(claimed(self.folder, Settings.of(config, None, True)))
        self.launch = Launch(
            self.folder, self.claim.info.launch, "", 1 << 22, 2, 1 << 28, False, ""
        )
        settings = {"settings": self.claim.settings, "changes": tuple(self.claim.all_changes())}
        self.launch, self.restarts = replace(self.launch, fast_tier=tier, **settings), 0
        write_spec(self.launch, cls, self.claim.mark is not None, args)
        self._numbers, self._incarnations = itertools.count(), itertools.count(1)
        self.process = ActorProcess(self.launch, next(self._incarnations))
        self.callback(lambda: self.process.close())
        self.actors = _Actors(self)
        self.callback(self.claim.chance.stop)
        self.recoveries = []  # the check and the summary of each
        try:
            self._work()
        except BaseException:
            self.close()
            raise

    def begin(self, **objects):
        """Does what `run.steps` does, and returns the first step that is not finished."""
        plan = SimpleNamespace(snapshots=Snapshots(), keep=2, divergence=Divergence())
        parts = LaunchParts(plan, self.claim, None, None, self.launch, self.actors)
        self.committer = StepCommitter(parts, objects, CarriedRefs(self.launch))
        self.resumed = self.committer.begin(1 << 30)
        self.claim.update(first_step=self.claim.mark.step if self.claim.mark else 0)
        return self.claim.info.first_step

    def commit(self, step, **row):
        self.committer.commit(step, StepLog(row))

    def _work(self, is_recovery=False):
        self._on_work(is_recovery)
        while self.process.has_work:
            self.process.work()
            self._on_work(False)  # a call that was running at a death is made again live

    def header(self, method):
        number = next(self._numbers)
        return Header(f"driver {self.launch.number}", number, method, 1, number, number)

    def call(self, method, *args, header=None):
        header = header or self.header(method)
        while True:
            task = self.process.call(header, *args)
            with suppress(PlannedExit):
                self._work(is_recovery=method.endswith("Resume"))
                break
            self.restarts += 1
            self._replace_the_process()
        if isinstance(value := task.result(), RayTaskError):
            raise value.cause
        return pickle.loads(pickle.dumps(value))

    def _replace_the_process(self):
        while True:
            self.process.close()
            self.process = ActorProcess(self.launch, next(self._incarnations))
            with suppress(PlannedExit):
                return self._work(is_recovery=True)
            self.restarts += 1

    def kill(self):
        """Returns the check of the recovery. One that diverges leaves the watchdog's request."""
        try:
            self._replace_the_process()
        except Diverged as error:
            before = finished_steps(self.folder) + 1
            request = Request.after_failure(self.launch.number, IDENTITY.name, before, str(error))
            write_request(self.folder, request)
            raise
        self.recoveries.append((self.process.watchdog.check, self.process.watchdog.summary))
        return self.process.watchdog.check
