"""Answers the requests of other processes to create, find or kill a kept actor."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from raykeep.calls.directory import Create, Request
from raykeep.calls.serialization import Packed, pack, pack_error, unpack
from raykeep.util.log import ignoring


class RequestServer:
    """Each request gets a thread, as a new actor's `__init__` may itself ask for another."""

    def __init__(self, watchdog: Any, handle: Callable[[Request], Any]) -> None:
        self._watchdog = watchdog
        self._handle = handle
        self._created: dict[str, Future[tuple[Packed, bool]]] = {}
        self._lock = threading.Lock()
        self._is_open = True
        self._listen()

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def _listen(self) -> None:
        def on_request(done: Future[Any]) -> None:
            if done.exception() is None and done.result() is not None:
                threading.Thread(
                    target=self._serve, args=done.result(), name="raykeep-request", daemon=True
                ).start()

        with self._lock:
            if self._is_open:
                self._watchdog.next_request.remote().future().add_done_callback(on_request)

    def _serve(self, key: str, packed: Packed) -> None:
        self._listen()
        own: Future[tuple[Packed, bool]] = Future()
        if (answer := self._created.setdefault(key, own)) is own:
            own.set_result(self._answer(key, packed))
        result = answer.result()
        with self._lock, ignoring(RayError):
            if self._is_open and ray.is_initialized():
                self._watchdog.answer.remote(key, result)

    def _answer(self, key: str, packed: Packed) -> tuple[Packed, bool]:
        has_created = False
        try:
            answer = pack(self._handle(request := unpack(packed)))
            has_created = isinstance(request, Create)
            return answer, False
        except Exception as error:
            return pack_error("the driver", error), True
        finally:
            if not has_created:  # the others do no harm if they are repeated
                del self._created[key]
