"""Builds a server's object, calls its methods, and logs those that a new process repeats."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle

from raykeep.actor import mkl
from raykeep.actor.spec import ActorSpec
from raykeep.actor.user_object import key_of_call, new_instance
from raykeep.calls.messages import Arguments, Header, Outcome
from raykeep.calls.methods import Kind, key_of
from raykeep.calls.serialization import Packed, pack
from raykeep.serving.call_log import CallLog, LoggedCall
from raykeep.serving.user_loop import UserLoop
from raykeep.store.lease import Lease


class ServedObject:
    """It lives on Ray's event loop, and hands the user's code to a `UserLoop`."""

    def __init__(self, spec: ActorSpec, log_path: Path, lease: Lease) -> None:
        self._spec = spec
        self._log_path = log_path
        self._lease = lease
        self._writing = asyncio.Lock()
        self._actor: Any = None
        self.log = CallLog.read(log_path)
        self.running: dict[str, LoggedCall] = {}  # the setup and `latest` calls, by id

    async def import_class(self) -> None:
        sys.path += [path for path in self._spec.sys_path if path not in sys.path]
        self._cls, _ = await asyncio.to_thread(cloudpickle.loads, self._spec.cls)
        is_async = inspect.iscoroutinefunction(self._cls.__init__) or any(
            each.is_async for each in self._spec.methods.values()
        )
        concurrency = self._spec.overlap or (1000 if is_async else 1)
        self._user = UserLoop(is_async=is_async, concurrency=concurrency)

    async def build(self) -> None:
        """Run `__init__`, and then each logged call."""

        def init() -> Any:
            packed, inputs = self._spec.arguments
            args, kwargs = Arguments(packed, [*map(ray.get, inputs)]).open()
            mkl.choose_kernels()
            self._actor = new_instance(self._cls, args, kwargs)
            return self._actor.__init__(*args, **kwargs)

        await self._user.start(init)
        for each in self.log.calls:
            await self.start(each.method, Arguments(each.arguments))

    def start(
        self, method: str, arguments: Arguments, *, counted: bool = True
    ) -> "asyncio.Future[Any]":
        return self._user.start(self._job(method, arguments), counted=counted)

    def iterate(self, method: str, arguments: Arguments) -> AsyncIterator[Packed]:
        """Yield each item as it was when the generator gave it."""
        job = self._job(method, arguments)

        def packing() -> Any:
            if inspect.isasyncgen(generator := job()):
                return (pack(item) async for item in generator)
            return map(pack, generator)

        return self._user.iterate(packing)

    def _job(self, method: str, arguments: Arguments) -> Callable[[], Any]:
        def job() -> Any:
            args, kwargs = arguments.open()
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
        return any(each.call_id == call.call_id for each in self.log.calls)

    def add(self, call: LoggedCall, answer: tuple[Header, Outcome] | None) -> None:
        """Note a call that has succeeded. Its outcome may leave after `write_log`."""
        self.log.add(call._replace(is_finished=True))
        if answer is not None:
            self.log.answers.add(*answer)

    async def write_log(self) -> None:
        async with self._writing:
            data = self.log.encode()
            await asyncio.to_thread(self._lease.write, self._log_path, data, durable=False)
