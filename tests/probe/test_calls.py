"""What a process says of where its calls wait."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

from raykeep.actor.serving.user_loop import UserLoop
from raykeep.probe import frames
from raykeep.probe.calls import CallsInFlight, follow_strands
from raykeep.store.nodes import WaitsFor


class Server:
    def __init__(self):
        self.is_open = asyncio.Event()
        self._lock = threading.Lock()
        self._lock.acquire()

    def release(self):
        self._lock.release()

    def blocks(self):
        with self._lock:
            pass

    async def naps(self):
        await asyncio.sleep(100)

    async def on_a_thread(self):
        await asyncio.to_thread(self.blocks)

    async def on_the_loop(self):
        self.blocks()

    async def in_a_task(self):
        await asyncio.wait_for(asyncio.gather(self.for_a_ref(), self.naps()), 100)

    async def in_a_librarys_task(self):
        await asyncio.gather(asyncio.sleep(100))

    async def for_its_own_event(self):
        await asyncio.Event().wait()

    async def paused(self):
        await self.is_open.wait()

    async def for_a_ref(self):
        (future := concurrent.futures.Future()).object_ref = None
        await asyncio.wrap_future(future)


@pytest.mark.parametrize(
    ("method", "waits_for", "function"),
    [
        ("on_a_thread", WaitsFor.THREAD, "blocks"),
        ("on_the_loop", WaitsFor.THREAD, "blocks"),
        ("in_a_task", WaitsFor.AWAITABLE, "naps"),
        ("in_a_librarys_task", WaitsFor.AWAITABLE, "in_a_librarys_task"),
        ("for_its_own_event", WaitsFor.SIGNAL, "for_its_own_event"),
        ("paused", WaitsFor.LATER_CALL, "paused"),
        ("for_a_ref", WaitsFor.RAY, "for_a_ref"),
    ],
)
def test_a_call_is_followed_to_where_it_waits(method, waits_for, function):
    calls, server = CallsInFlight(), Server()

    async def look():
        loop = UserLoop(is_async=True, concurrency=2)
        work = loop.start(getattr(server, method), calls.running("c/1", method, None))
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            await asyncio.sleep(0.01)
            wait = calls.look(tick=1.0, after=0.0)["wait"]
            if wait and (wait["waits_for"], wait["place"].partition(" ")[0]) == (
                waits_for,
                function,
            ):
                break
        server.release()
        work.cancel()
        return wait

    wait = asyncio.run(look())
    assert (wait["call"], wait["waits_for"]) == ("c/1", waits_for)
    assert wait["place"].startswith(f"{function} ({__file__}:")


def test_only_a_call_with_new_arguments_is_progress():
    calls, advances = CallsInFlight(), []
    for arguments in (b"a", b"a", b"b"):
        with calls.running("", "score", arguments):
            pass
        advances.append(calls.look(1.0, 0.0)["advances"])
    assert advances[0] == advances[1] < advances[2]


def test_the_users_function_is_named_and_not_the_library_that_it_has_called():
    library, users = "/env/site-packages/sympy/core.py", "/home/me/reward.py"
    of_py_spy = f"Thread 1 (idle)\n    wait ({threading.__file__}:3)\nThread 2\n"
    of_py_spy += f"    expand ({library}:5)\n    score ({users}:7)\n    main (/home/me/run.py:1)"
    of_faulthandler = f'Thread 0x1:\n  File "{library}", line 5 in expand'
    assert frames.users_place(of_py_spy) == f"score ({users}:7)"
    assert frames.users_place(of_faulthandler) == f"expand ({library}:5)"


def test_an_executors_job_may_be_given_by_keywords():
    async def main():
        follow_strands(loop := asyncio.get_running_loop())
        return await loop.run_in_executor(executor=None, func=lambda: 7)

    assert asyncio.run(main()) == 7
