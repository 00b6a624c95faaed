"""Holds the user's object and calls its methods."""

import asyncio
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray

from raykeep.actor import scope
from raykeep.actor.anchors import Anchors, kept_attributes, walk
from raykeep.actor.as_built import fingerprints
from raykeep.actor.audit import Audit
from raykeep.actor.calls import Arguments, Header, Outcome
from raykeep.actor.methods import Kind
from raykeep.actor.packing import Packed
from raykeep.actor.user_thread import UserThread
from raykeep.diagnose.errors import poisons_the_process

INIT = Header("", 0, "__init__")


class Performer:
    def __init__(
        self, cls: type, init: Arguments, thread: UserThread, audit: Audit | None, *, hold: bool
    ) -> None:
        self._audit = audit
        self._cls = cls
        self._init = init
        self._thread = thread
        self._hold = hold
        self.discard()

    def discard(self) -> None:
        """Start over with an object whose `__init__` has not run."""
        self.actor: Any = object.__new__(self._cls)
        self.anchors = Anchors(hold=self._hold)
        self.setups: list[tuple[str, bytes | None]] = []

    def perform(
        self, header: Header, kind: Kind, arguments: Arguments | None, running: scope.Scope
    ) -> tuple[Outcome, BaseException | None]:
        """The outcome, and the exception if it is one. `__init__` needs no arguments."""
        if kind != Kind.SETUP:
            with self._audited(header, kind):
                return self._call(header, arguments, running)
        before, prints = walk(self.actor), fingerprints(kept_attributes(self.actor))
        result = self._call(header, arguments, running)
        self.anchors.add_new(self.actor, before, prints)
        self.setups.append(setup_identity(header, arguments.packed if arguments else None))
        return result

    def _audited(self, header: Header, kind: Kind) -> AbstractContextManager[None]:
        return self._audit.during(self.actor, header.method, kind) if self._audit else nullcontext()

    def _call(
        self, header: Header, arguments: Arguments | None, running: scope.Scope
    ) -> tuple[Outcome, BaseException | None]:
        token = scope.active.set(running)
        try:
            if arguments is None:
                arguments = Arguments(self._init.packed, [*map(ray.get, self._init.inputs)])
            args, kwargs = arguments.open()
            value = getattr(self.actor, header.method)(*args, **kwargs)
            if inspect.iscoroutine(value):
                value = self._thread.wait_for(value)
            return Outcome.returning(header, value), None
        except (Exception, asyncio.CancelledError) as error:
            return _failure(header, error), error
        finally:
            running.close()
            scope.active.reset(token)

    async def perform_overlapping(self, header: Header, arguments: Arguments) -> Outcome:
        try:
            args, kwargs = arguments.open()
            with self._audited(header, Kind.READONLY):
                value = await getattr(self.actor, header.method)(*args, **kwargs)
            return Outcome.returning(header, value)
        except Exception as error:
            return _failure(header, error)


def setup_identity(header: Header, arguments: Packed | None) -> tuple[str, bytes | None]:
    return header.method, arguments.data if arguments else None


def _failure(header: Header, error: BaseException) -> Outcome:
    if poisons_the_process(error):
        raise error  # which ends it
    if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
        error.__traceback__ = error.__traceback__.tb_next  # start at the user's method
    return Outcome.raising(header, error)
