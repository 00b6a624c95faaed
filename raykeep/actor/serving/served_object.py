"""Builds a server's object, calls its methods, and logs those that a new process repeats."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable
from typing import Any

from raykeep.actor.process import mkl
from raykeep.actor.process.following import followed
from raykeep.actor.process.spec import ActorSpec
from raykeep.actor.process.user_object import key_of_call, new_instance
from raykeep.actor.serving.call_log import Entry, LoggedCall, StoredLog
from raykeep.actor.serving.item_hash import item_hash
from raykeep.actor.serving.user_loop import UserLoop
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import Kind, key_of
from raykeep.calls.serialization import Packed, pack


class ServedObject:
    """It lives on Ray's event loop, and hands the user's code to a `UserLoop`."""

    def __init__(self, spec: ActorSpec, stored: StoredLog) -> None:
        self._spec = spec
        self._stored = stored
        self._writing = asyncio.Lock()
        self._actor: Any = None
        self.log = stored.log
        self.asks_for_weights = spec.asks_for_weights
        self.shares_a_gpu = spec.shares_a_gpu
        self.running: dict[str, LoggedCall] = {}  # the setup and `latest` calls, by id

    async def import_class(self) -> None:
        self._cls, _ = await asyncio.to_thread(self._spec.import_class)
        is_async = inspect.iscoroutinefunction(self._cls.__init__) or any(
            each.is_async for each in self._spec.methods.values()
        )
        concurrency = self._spec.overlap or (1000 if is_async else 1)
        self._user = UserLoop(is_async=is_async, concurrency=concurrency)

    async def build(self) -> None:
        """Run `__init__`, and then each logged call."""

        def init() -> Any:
            args, kwargs = self._spec.fetch_arguments().open()
            mkl.choose_kernels()
            self._actor = new_instance(self._cls, args, kwargs)
            return self._actor.__init__(*args, **kwargs)

        await self._user.start(init)
        for each in list(self.log.calls.values()):
            await self.start(each.method, Arguments(each.arguments))

    def start(
        self, method: str, arguments: Arguments, call_id: str = "", *, counted: bool = True
    ) -> "asyncio.Future[Any]":
        around = followed(call_id, method, arguments)
        return self._user.start(self._job(method, arguments), around, counted=counted)

    def iterate(
        self, method: str, arguments: Arguments, call_id: str
    ) -> AsyncGenerator[list[tuple[Packed, bytes]], None]:
        """Yield the items that are ready, each as it was when it was given, and with its hash."""
        job = self._job(method, arguments)

        def with_hash(item: object) -> tuple[Packed, bytes]:
            return (packed := pack(item)), item_hash(item, packed)

        def packing() -> Any:
            if inspect.isasyncgen(generator := job()):
                return (with_hash(item) async for item in generator)
            return map(with_hash, generator)

        return self._user.iterate(packing, followed(call_id, method, arguments))

    def _job(self, method: str, arguments: Arguments) -> Callable[[], Any]:
        def job() -> Any:
            args, kwargs = arguments.open()
            mkl.choose_kernels()
            return getattr(self._actor, method)(*args, **kwargs)

        return job

    def to_log(self, call_id: str, method: str, arguments: Arguments) -> LoggedCall:
        slot = call_id
        if self._spec.methods[method].kind == Kind.LATEST:
            slot = method
            if key_of(bound := getattr(self._actor, method)) is not None:
                slot += f"[{key_of_call(bound, *arguments.open())}]"
        return LoggedCall(call_id, method, slot, arguments.for_journal(), self.log.in_loop, False)

    def kind_of(self, method: str) -> Kind | None:
        return self._spec.methods[method].kind if method in self._spec.methods else None

    def has_made(self, call: LoggedCall) -> bool:
        made = self.log.calls.get(call.slot)
        return made is not None and made.call_id == call.call_id

    async def add(self, entry: Entry) -> None:
        """Change the log, and return once a new process would know of that."""
        async with self._writing:
            self.log.apply(entry)
            await asyncio.to_thread(self._stored.append, entry)
