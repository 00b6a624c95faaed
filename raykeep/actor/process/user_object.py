"""Holds the user's object, and calls its methods."""

import asyncio
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from raykeep.actor.process import given, mkl
from raykeep.actor.process.async_watch import AsyncWatch
from raykeep.actor.process.backlog import Backlog
from raykeep.actor.process.file_watch import FileWatch
from raykeep.actor.process.following import followed
from raykeep.actor.process.loss_check import LossCheck
from raykeep.actor.process.observer import ActorObserver
from raykeep.actor.process.server_calls import ServerCalls
from raykeep.actor.process.spec import ActorSpec
from raykeep.actor.process.user_thread import UserThread
from raykeep.calls import scope
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import Kind, key_of
from raykeep.calls.serialization import Packed, pack_in_place
from raykeep.change import places, whole
from raykeep.change.chance import ChanceWatch
from raykeep.checkpoint.scanner import Scan, Scanner
from raykeep.checkpoint.stateful import is_stateful
from raykeep.context import Launch
from raykeep.diagnose.errors import poisons_the_process
from raykeep.errors import RaykeepError
from raykeep.replay.records import Record
from raykeep.state import digest, fingerprint, process_settings
from raykeep.state.attributes import kept_attributes, walk
from raykeep.state.capture import notice_changes
from raykeep.state.digest import Digest
from raykeep.state.fingerprint import Taken
from raykeep.state.gc_pause import GcPaused
from raykeep.state.live_objects import LiveObjects
from raykeep.state.plain_values import plain_hashes
from raykeep.state.surroundings import Surroundings
from raykeep.state.trees import Path
from raykeep.state.user_code import code_hash

INIT = Header("", 0, "__init__")


class UserObject:
    """With `hold`, what the setup calls build stays alive until a checkpoint has been loaded."""

    def __init__(
        self,
        launch: Launch,
        spec: ActorSpec,
        cls: type,
        thread: UserThread,
        servers: ServerCalls,
        observer: ActorObserver,
        backlog: Backlog,
        *,
        hold: bool,
    ) -> None:
        self.scanner = Scanner(launch.budget)
        self._still_limit = launch.timeouts.overdue
        self.observer = observer
        self._cls = cls
        self._spec = spec
        self._servers = servers
        self._backlog = backlog
        self.pushes = {name for name, each in spec.methods.items() if each.pushes}
        self._thread = thread
        self._hold = self.is_rehearsing = hold
        self._other_threads = set(threading.enumerate())
        self.code = code_hash(cls)
        self.files = FileWatch()
        self.surroundings = Surroundings(cls)
        self.losses = LossCheck(cls, self.surroundings)
        self.actor: Any = None
        self._settings = process_settings.of_this_process
        self._settings.forget()
        self.reset()

    def reset(self) -> None:
        """Start over with an object whose `__init__` has not run."""
        if self.actor is not None:
            self.surroundings.put_back()
        self.actor = None  # until `__init__` is called
        self.live_objects = LiveObjects(
            hold=self._hold, follow_file=self.files.follow, surroundings=self.surroundings
        )
        self.setups: list[object] = []
        self.children = itertools.count(1)  # the actors that those calls create

    def call(
        self, header: Header, kind: Kind, arguments: Arguments | None, running: scope.CallScope
    ) -> tuple[Outcome, BaseException | None]:
        """Call a method. Returns its outcome, and its exception if it raised.

        `arguments` is None for `__init__`, whose arguments are in the actor's spec.
        """
        pushes, running.builds = header.method in self.pushes, kind == Kind.SETUP
        watch = self.files.during(header.call_id, kind)
        settings = self._settings.during_a_call(builds=running.builds)
        self._servers.before_call(running, kind, pushes=pushes)
        with watch, settings:
            if kind == Kind.SETUP:
                outcome, error = self._set_up(header, arguments, running)
            else:
                with self.observer.during_call(self.actor, header.method, kind):
                    outcome, error = self._invoke(header, kind, arguments, running)
        self._servers.after_call(pushes=pushes, succeeded=error is None)
        return outcome, error

    def _set_up(
        self, header: Header, arguments: Arguments | None, running: scope.CallScope
    ) -> tuple[Outcome, BaseException | None]:
        before, hashes = walk(self.actor), plain_hashes(kept_attributes(self.actor))
        built = self.live_objects.as_they_are()
        if self.actor is not None:
            notice_changes(self.actor, self.live_objects, is_thorough=True)
            self.live_objects.notice_left_out(self.actor)
        result = self._invoke(header, Kind.SETUP, arguments, running)
        self.live_objects.absorb(built)
        self.live_objects.add_new(self.actor, before, hashes)
        self.losses.after_setup(self.actor)
        if running.built is not None:
            running.built["details"] = whole.Details(self.actor, self.live_objects).found
            running.built["variables"] = given.variable_hashes(self.surroundings)
        self.setups.append(setup_key(header, arguments.packed if arguments else None))
        return result

    def _note_the_arguments(
        self, header: Header, arguments: dict[str, Any], running: scope.CallScope
    ) -> None:
        size = math.inf if self._spec.arguments.inputs else self._spec.arguments.packed.size()
        is_init = header.method == INIT.method
        running.given, notes = given.noted(arguments, self.scanner, size=size if is_init else None)
        running.built = dict(notes)

    @contextmanager
    def _watching_for_chance(self, running: scope.CallScope) -> Iterator[None]:
        watch = ChanceWatch(self._cls)
        if self.is_rehearsing:
            watch.start()
        try:
            yield
        finally:
            watch.stop()
            assert running.built is not None
            running.built["chance"] = sorted(watch.sources)

    def arguments_of(self, setup: Record) -> dict[str, Any]:
        """Return a setup call's arguments by name. Those of `__init__` are this launch's."""
        arguments = Arguments(setup.arguments) if setup.arguments else self._spec.fetch_arguments()
        return given.by_name(getattr(self.actor, setup.method), *arguments.open())

    def call_on_change(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        if inspect.iscoroutine(value := self.actor.on_change(old, new)):
            self._thread.wait_for(value)

    def describe(self) -> whole.Description:
        with GcPaused():
            return whole.describe(self.actor, self.live_objects, self.scanner)

    def objects(self) -> tuple[Any, Mapping[int, tuple[Path, Any]]]:
        return self.actor, whole.Details(self.actor, self.live_objects).objects

    def put(self, values: Mapping[Path, Any]) -> None:
        for path, value in values.items():
            places.put(self.actor, path, value)

    def _behind(self, running: str) -> list[str]:
        return [] if self.has_threads() else self._backlog.behind(running)

    def is_stateless(self) -> bool:
        return not kept_attributes(self.actor) and not is_stateful(self.actor)

    def has_threads(self) -> bool:
        """Say whether the user's code has started a thread that still runs, and may do anything."""
        new = set(threading.enumerate()) - self._other_threads
        return any(not each.name.startswith(("raykeep", "Dummy", "tqdm_monitor")) for each in new)

    def fingerprint(self) -> Taken:
        with GcPaused():
            return fingerprint.take(self.actor, self.live_objects)

    def digest(self, taken: Taken, known: Mapping[object, Scan]) -> Digest:
        """Hash what the fingerprint that has just been taken leaves out."""
        if not taken.is_partial and all(len(key) == 1 for key in taken.fingerprint):
            return digest.NOTHING
        with GcPaused():
            return digest.take(
                self.actor,
                self.live_objects,
                self.scanner,
                known,
                taken.cut_short,
                taken.fingerprint,
            )

    def _invoke(
        self, header: Header, kind: Kind, arguments: Arguments | None, running: scope.CallScope
    ) -> tuple[Outcome, BaseException | None]:
        token = scope.active.set(running)
        self.losses.note_a_call()
        try:
            args, kwargs = (arguments or self._spec.fetch_arguments()).open()
            mkl.choose_kernels()
            if header.method == INIT.method:
                self.actor = new_instance(self._cls, args, kwargs)
            method = getattr(self.actor, header.method)
            if kind == Kind.SETUP and not running.is_restoring:
                self._note_the_arguments(header, given.by_name(method, args, kwargs), running)
            elif kind == Kind.LATEST:
                running.key = key_of_call(method, args, kwargs)
            with (
                self._watching_for_chance(running) if running.built else nullcontext(),
                followed(header.call_id, header.method, arguments),
            ):
                value = method(*args, **kwargs)
                if inspect.iscoroutine(value):
                    behind = partial(self._behind, header.method)
                    watch = AsyncWatch(value, behind, self._still_limit)
                    value = self._thread.wait_for(watch.run(header.method))
            return Outcome.returning(header, value, pack_in_place), None
        except (Exception, asyncio.CancelledError) as error:
            return _failure(header, error), error
        finally:
            running.close()
            scope.active.reset(token)

    async def call_overlapping(
        self, header: Header, arguments: Arguments, is_fatal: Callable[[Exception], bool]
    ) -> Outcome:
        try:
            args, kwargs = arguments.open()
            self.losses.note_a_call()
            observed = self.observer.during_call(self.actor, header.method, Kind.READONLY)
            following = followed(header.call_id, header.method, arguments)
            with observed, self._settings.during_an_overlapping_call(), following:
                value = await getattr(self.actor, header.method)(*args, **kwargs)
            return Outcome.returning(header, value, pack_in_place)
        except Exception as error:
            if is_fatal(error):
                raise
            return _failure(header, error)


def new_instance(cls: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return an instance whose `__init__` has not run."""
    actor = cls.__new__(cls) if cls.__new__ is object.__new__ else cls.__new__(cls, *args, **kwargs)
    if not isinstance(actor, cls):
        raise RaykeepError(f"{cls.__name__}.__new__ must return an instance of that class")
    return actor


def key_of_call(method: Any, args: list[Any], kwargs: dict[str, Any]) -> str | None:
    """Return what tells a keyed `latest` method's calls apart. None for one with no key."""
    if (key := key_of(method)) is None:
        return None
    value = given.by_name(method, args, kwargs).get(key)
    return ascii(sorted(fingerprint.of_value("", value).values()))


def setup_key(header: Header, arguments: Packed | None) -> object:
    """Return a value that is equal for two setup calls with the same method and arguments."""
    parts = arguments.parts() if arguments and arguments.payloads() else ()
    large = [(each.data, each.payload and each.payload.digest) for each in parts]
    return header.method, arguments.data if arguments else None, large


def _failure(header: Header, error: BaseException) -> Outcome:
    """Turn an exception into an outcome, or raise it if the process is of no more use."""
    if poisons_the_process(error):
        raise error  # which ends it
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        error.__traceback__ = error.__traceback__.tb_next  # start at the user's method
    return Outcome.raising(header, error)
