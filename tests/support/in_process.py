"""A kept actor without Ray: its real server, journal and checkpoints, moved step by step.

What Ray, the watchdog and the scheduler would decide is left to the test: when a call arrives, when
the user's thread runs, and when the process dies.
"""

import asyncio
import itertools
import os
from collections import deque
from contextlib import ExitStack, suppress
from unittest.mock import patch

from ray import cloudpickle

from raykeep import KeptActor, context
from raykeep.actor.hosts import host, kept_host
from raykeep.actor.process.spec import ActorSpec
from raykeep.calls.messages import Arguments, encode_call
from raykeep.calls.methods import methods_of
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import Peers
from raykeep.state import surroundings
from raykeep.state.transient import declared
from raykeep.store.actor_records import Enrolment
from raykeep.store.journal import Journal
from raykeep.store.lease import Lease
from raykeep.store.pulse import PulseWriter
from raykeep.util import ownership

IDENTITY = ActorIdentity("actor")


def _with_the_world(cls):
    """A test's upper-case globals outlive each incarnation here, as the world outside does."""
    return declared(cls) | {"tests.*:[A-Z][A-Z]*"}


class Killed(BaseException):
    """Ends a job on the user's thread as SIGKILL would: nothing catches it."""


class PlannedExit(BaseException):
    """The process has asked to be replaced."""


def torn_append(after):
    """Lets that many records through. The process is then killed in the middle of the next."""
    append, count = Journal.append, itertools.count()

    def append_or_tear(journal, record):
        append(journal, record)
        if next(count) == after:
            os.ftruncate(journal._fd, journal.segment_bytes - len(record) // 2)
            raise Killed

    return patch.object(Journal, "append", append_or_tear)


class SteppedThread:
    def __init__(self, on_failure):
        self.jobs = deque()

    def submit(self, job):
        self.jobs.append((future := asyncio.get_running_loop().create_future(), job))
        return future


class Admitted:
    """The watchdog's part, which always says yes."""

    exit_on_error = exit_with_a_linked = monitor = None
    is_first_process, deaths_in_a_row = False, 0
    enrolment, is_ready_for_arrivals = Enrolment(), False

    def __init__(self, lease, pulse):
        self.take_lease, self.join_group = lambda: lease, Coordinator
        self.pulse, self.peers = pulse, Peers()

    def keep_arrivals_packed(self):
        self.is_ready_for_arrivals = True

    async def wait_for_permission(self):
        assert self.is_ready_for_arrivals, "calls arrive during this wait"

    async def report_ready(self, summary, check):
        self.summary, self.check = summary, check

    def exit_as_planned(self):
        raise PlannedExit

    def spans_nodes(self):
        return False

    def memory_usage(self): ...


def _stop_listening(earlier):
    """A dead incarnation lingers here as garbage, and would go on scanning each new module."""
    ownership._listeners[:] = [e if e in earlier else lambda: None for e in ownership._listeners]


def write_spec(launch, cls, resuming, args=()):
    pickled, methods = cloudpickle.dumps((cls, {})), methods_of(cls, KeptActor)
    ActorSpec(pickled, methods, Arguments.of(args, {}), [], resuming, 1000).write(
        launch, IDENTITY.group
    )


class ActorProcess(ExitStack):
    """One incarnation. Closing it is its death."""

    def __init__(self, launch, number):
        super().__init__()
        self._loop = asyncio.new_event_loop()
        lease = Lease.for_actor(launch.folder, launch.number, IDENTITY.label, number)
        pulse = PulseWriter(launch.watch.path / f"{number}.pulse")
        self.watchdog = Admitted(lease, pulse)
        self.enter_context(patch.object(host, "WatchdogClient", lambda *_: self.watchdog))
        self.enter_context(patch.object(kept_host, "UserThread", SteppedThread))
        self.enter_context(patch.object(context, "_current", None))  # which an actor sets
        keep_packed = self.watchdog.keep_arrivals_packed
        self.enter_context(patch.object(kept_host, "keep_arrivals_packed", keep_packed))
        self.enter_context(patch.dict(os.environ))
        self.enter_context(patch.object(surroundings, "declared", _with_the_world))
        self.callback(_stop_listening, [*ownership._listeners])
        self.callback(os.close, pulse._fd)
        self.callback(self._end)
        self._server = self._on_the_loop(
            lambda: kept_host.KeptHost(launch, IDENTITY, Enrolment(), ((), ()))
        )

    @property
    def has_work(self):
        return bool(self._server._thread.jobs)

    @property
    def services(self):
        return self._server._lifecycle.services

    def work(self):
        """The user's thread runs its next job, and any save that this begins is finished."""
        future, job = self._server._thread.jobs.popleft()
        self._on_the_loop(lambda: future.set_result(job()))
        self.finish_any_save()

    def finish_any_save(self):
        self.services.checkpointer.wait()

    def call(self, header, *args):
        message = encode_call(header, Arguments.of(args, {}).packed)
        return self._on_the_loop(lambda: asyncio.ensure_future(self._server.call(message)))

    def advance(self, caller, floor):
        self._on_the_loop(lambda: asyncio.ensure_future(self._server.advance(caller, floor)))

    def cancel(self, task):
        self._on_the_loop(task.cancel)

    def _on_the_loop(self, action):
        async def act_and_settle():
            result = action()
            for _ in range(12):  # more turns than the longest chain of callbacks
                await asyncio.sleep(0)
            return [result]

        return self._loop.run_until_complete(act_and_settle())[0]

    def _end(self):
        with suppress(AttributeError):  # it had not started
            self.services.writer.journal.close()
        with suppress(AttributeError):
            self._server._lifecycle._context._space.close()
        self._server._thread.jobs.clear()
        self._on_the_loop(lambda: [task.cancel() for task in self._others()])
        self._loop.close()

    def _others(self):
        return asyncio.all_tasks() - {asyncio.current_task()}
