"""The Ray actor around a user's object. Ray restarts it; it restores what was inside."""

import asyncio
import ctypes
import faulthandler
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray import cloudpickle

from raykeep import lock
from raykeep.actor import generators, launch
from raykeep.actor.blueprint import Blueprint, Live
from raykeep.actor.calls import Arguments, Header, Outcome
from raykeep.actor.gate import Gate, Ticket
from raykeep.actor.keeper import Keeper
from raykeep.actor.methods import Kind
from raykeep.actor.parts import Parts, open_parts
from raykeep.actor.performer import INIT, Performer
from raykeep.actor.recovery import Recovered, recover
from raykeep.actor.saver import first_generators
from raykeep.actor.user_thread import UserThread
from raykeep.diagnose.exits import cause_of_exception
from raykeep.errors import ActorLost, RaykeepError
from raykeep.store import documents
from raykeep.store.folder import WATCHDOG, Owner
from raykeep.store.processes import PulseWriter, pulse_path, sigterm_path

# The driver's own calls. They pass the gate in order with its calls of the user's methods.
STAND, SAVE, REWIND, FINISH = "@stand", "@save", "@rewind", "@finish"
_LOCK_PATIENCE = 60.0
_LONGEST_BACK_OFF = 30.0


class Shell:
    _pulse: PulseWriter

    def __init__(self, here: launch.Launch, name: str, live: Live) -> None:
        self._launch = launch.current = here
        self._name = name
        self._lost: ActorLost | None = None
        self._opening = asyncio.ensure_future(self._open(live))
        # Plain methods run on a thread of their own, where a blocking `ray.get` harms nothing.
        os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")

    def __repr__(self) -> str:
        return getattr(self, "_name", type(self).__name__)

    async def call(self, header: Header, packed: Any, *inputs: Any) -> Any:
        if not self._opening.done():
            await asyncio.shield(self._opening)
        if self._lost is not None:
            raise self._lost.with_traceback(None)
        if self._gate.is_past(header):
            outcome = await self._thread.submit(lambda: self._keeper.recall(header))
        else:
            outcome = await self._gate.enter(self._ticket(header, Arguments(packed, inputs)))
        return outcome.for_ray(header.num_returns)

    async def advance(self, caller: str, floor: int) -> None:
        await asyncio.shield(self._opening)
        if self._lost is None:
            await self._gate.advance(caller, floor)

    def _ticket(self, header: Header, arguments: Arguments) -> Ticket:
        thread = self._thread
        method = self._plan.methods.get(header.method)
        if method is None:
            control = partial(self._control, header, arguments)
            return Ticket(header, partial(thread.submit, control), alone=header.method != FINISH)
        if method.kind == Kind.READONLY and method.is_async:
            overlapping = lambda: self._keeper.run_overlapping(header, arguments)  # noqa: E731
            return Ticket(header, partial(thread.overlap, overlapping), alone=False, stoppable=True)
        job = lambda: self._keeper.run(header, method.kind, arguments)  # noqa: E731
        return Ticket(header, partial(thread.submit, job), alone=method.kind != Kind.READONLY)

    def _control(self, header: Header, arguments: Arguments) -> Outcome:
        args, _ = arguments.open()
        if header.method == REWIND:
            return Outcome.returning(header, self._rewind(*args))
        keeper = self._keeper
        actions: dict[str, Callable[..., object]] = {
            STAND: partial(keeper.stand, header),
            SAVE: keeper.saves.on_demand,
            FINISH: keeper.parts.saver.wait,
        }
        try:
            return Outcome.returning(header, actions[header.method](*args))
        except RaykeepError as error:
            return Outcome.raising(header, error)

    async def _open(self, live: Live) -> None:
        try:
            plan = self._plan = Blueprint.read(self._launch, self._name, live)
            self._loop = asyncio.get_running_loop()
            self._gate = Gate(plan.overlap)
            if await self._ask_to_start():
                self._thread = UserThread(self._fail)
                summary = await self._thread.submit(self._start)
                await self._watchdog.ready.remote(self._name, self._worker_id, summary)
        except Exception as error:  # the watchdog could not write its record, say
            message = f"{self._name} could not start: {error}"
            self._lost = ActorLost(self._name, cause_of_exception(error), message)

    async def _ask_to_start(self) -> bool:
        plan, context = self._plan, ray.get_runtime_context()
        self._worker_id = context.get_worker_id()
        self._watchdog = ray.get_actor(WATCHDOG, self._launch.namespace)
        await self._watchdog.enrol.remote(self._name, context.get_actor_id(), plan.max_restarts)
        entry = await self._watchdog.admit.remote(
            self._name, self._worker_id, os.getpid(), context.get_node_id()
        )
        if entry.lost is not None:
            self._lost = ActorLost(self._name, entry.lost_cause, entry.lost)
            return False
        pulse = pulse_path(self._launch.folder, self._launch.number, self._name, self._worker_id)
        self._pulse = PulseWriter(pulse)
        _die_at_once_on_sigterm(sigterm_path(pulse))
        await asyncio.sleep(min(entry.start_at - time.time(), _LONGEST_BACK_OFF))
        return True

    def _start(self) -> str:
        plan = self._plan
        self._folder = self._launch.folder.actor(self._name)
        if lock.acquire(self._folder.lock, _LOCK_PATIENCE) is None:
            raise RaykeepError(f"an earlier process still holds {self._folder.lock}")
        info = self._launch.folder.read_info()
        if info is None or info.launch != self._launch.number:
            os._exit(1)  # another driver has the folder now
        sys.path += [path for path in plan.sys_path if path not in sys.path]
        cls = cloudpickle.loads(plan.cls)
        rehearsal = plan.resuming and documents.read(Owner, self._folder.owner) != self._owner
        performer = Performer(cls, plan.arguments, self._thread, hold=rehearsal)
        parts = open_parts(self._launch, self._name, performer, self._pulse, rehearsal=rehearsal)
        return self._take_up(parts).summary()

    @property
    def _owner(self) -> Owner:
        return Owner(self._launch.number)

    def _rewind(self, position: int) -> list[str]:
        """Leave the rehearsal for the real history, as it was at the mark. Returns warnings."""
        old = self._keeper.parts
        if not old.is_rehearsal:
            return []
        old.saver.wait()
        old.journal.close()
        parts = open_parts(
            self._launch,
            self._name,
            old.performer,
            self._pulse,
            rehearsal=False,
            rewind_to=position,
        )
        parts.journal.sync()
        documents.write(self._folder.owner, self._owner)
        shutil.rmtree(old.history.path)
        recovered = self._take_up(parts, resumed=True)
        parts.performer.anchors.let_go()
        return recovered.warnings()

    def _take_up(self, parts: Parts, *, resumed: bool = False) -> Recovered:
        recovered = recover(parts)
        book, intent = recovered.book, recovered.intent
        if resumed:
            book.forget_passing_callers()
        if intent is None:
            parts.shelf.drop_from(book.published)
        parts.saver.newest = recovered.position
        keeper = self._keeper = Keeper(parts, book)
        if not book.setups:
            if parts.is_rehearsal and intent is None:
                generators.restore(first_generators(self._folder.history, parts.launch.budget))
            self._pulse.between_calls("in __init__")
            keeper.initialise()
        self._pulse.between_calls("while idle")
        answers = {caller: dict(answers) for caller, answers in book.answers.items()}
        self._loop.call_soon_threadsafe(self._gate.learn, dict(book.floors), answers)
        if intent is not None and (header := intent.header) not in (None, INIT):
            assert header is not None
            assert intent.kind is not None
            assert intent.arguments is not None
            job = partial(
                keeper.run, header, intent.kind, Arguments(intent.arguments), resumed=True
            )
            start = partial(self._thread.submit, job)
            self._loop.call_soon_threadsafe(lambda: self._gate.resume(Ticket(header, start, True)))
        return recovered

    def _fail(self, error: BaseException) -> NoReturn:
        """The object may now be ahead of its journal, so only a new process can go on."""
        try:
            explained = isinstance(error, RaykeepError)
            if not explained and not isinstance(error, SystemExit):
                traceback.print_exception(error)
            text = str(error) if explained else f"{type(error).__name__}: {error}"
            report = cause_of_exception(error), text[:2000], explained
            with suppress(Exception):
                ray.get(self._watchdog.failed.remote(self._name, self._worker_id, *report))
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)


def _die_at_once_on_sigterm(evidence: Path) -> None:
    """Ray's handler refuses new calls and waits for those inside, which may be waiting for them.

    This is not the main thread, where alone Python sets handlers.
    """
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    faulthandler.register(signal.SIGTERM, os.open(evidence, os.O_WRONLY | os.O_CREAT), chain=True)
    # A SIGTERM to a forked child, as from a process pool, is no evidence about this process.
    os.register_at_fork(after_in_child=partial(faulthandler.unregister, signal.SIGTERM))
