"""An `async` call that waits for a later call to its own actor, and slow ones that do not."""

import asyncio
import socket
import sys
import threading
import time

import pytest
import ray

import raykeep
from raykeep.actor.process.async_watch import AsyncWatch
from tests.support.runs import incidents

LIMIT = 0.12
LONG = 3 * LIMIT


class Waits:
    def __init__(self, path=None):
        self.items, self.queue, self.event, self.path = [], asyncio.Queue(), asyncio.Event(), path

    async def put(self, item):
        self.items.append(item)

    async def polls(self):
        while not len(self.items):
            await asyncio.sleep(0.002)
        return self.items.pop()

    async def awaits_a_queue(self):
        return await self.queue.get()

    async def awaits_an_event(self):
        await self.event.wait()

    async def sleeps(self):
        await asyncio.sleep(LONG)

    async def counts_its_tries(self):
        tries = 0
        while not self.items and (tries := tries + 1) < 200:
            await asyncio.sleep(0.002)

    async def drains_an_attribute(self):
        self.items = [None] * 200
        while self.items:
            await asyncio.sleep(0.002)
            self.items.pop()

    async def watches_the_clock(self):
        end = time.monotonic() + LONG
        while not self.items and time.monotonic() < end:
            await asyncio.sleep(0.002)

    async def watches_a_file(self):
        threading.Timer(LONG, self.path.touch).start()
        while not self.path.exists():
            await asyncio.sleep(0.002)

    async def has_a_timeout(self):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(self.queue.get(), LONG)

    async def has_a_timer(self):
        asyncio.get_running_loop().call_later(LONG, self.event.set)
        await self.event.wait()

    async def awaits_a_thread(self):
        await asyncio.to_thread(time.sleep, LONG)

    async def awaits_a_socket(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            threading.Timer(LONG, theirs.send, [b"."]).start()
            asyncio.get_running_loop().add_reader(ours, self.event.set)
            await self.event.wait()
            asyncio.get_running_loop().remove_reader(ours)

    async def awaits_its_own_task(self):
        async def set_later():
            await asyncio.sleep(LONG)
            self.event.set()

        task = asyncio.create_task(set_later())
        await self.event.wait()
        await task


def play(waits, method, behind=("put",)):
    """Return the call's result, or raise its error."""
    try:
        return asyncio.run(
            AsyncWatch(getattr(waits, method)(), lambda: [*behind], LIMIT).run(method)
        )
    finally:
        assert sys.getprofile() is None


@pytest.mark.parametrize("method", ["polls", "awaits_a_queue", "awaits_an_event"])
def test_a_wait_that_only_a_later_call_can_end_is_an_error(method):
    text = rf'{method} waits.*put.*other calls wait behind it.*recovery="restart"'
    with pytest.raises(raykeep.RaykeepError, match=text):
        play(Waits(), method)


@pytest.mark.parametrize(
    "method",
    [
        *("sleeps", "counts_its_tries", "drains_an_attribute", "watches_the_clock"),
        *("watches_a_file", "has_a_timeout", "has_a_timer"),
        *("awaits_a_thread", "awaits_a_socket", "awaits_its_own_task"),
    ],
)
def test_a_slow_call_is_left_alone(method, tmp_path):
    assert play(Waits(tmp_path / "done"), method) is None


def test_a_still_call_that_holds_up_no_other_is_left_alone():
    waits = Waits()
    threading.Timer(LONG, waits.items.append, [1]).start()
    assert play(waits, "polls", behind=()) == 1


def test_the_actor_goes_on_after_that_error(cluster, run_dir, timeouts):
    timeouts(overdue=1.5)
    with raykeep.start(run_dir):
        queue = raykeep.wrap(Waits, transient=("queue", "event")).remote()
        got = queue.polls.remote()
        queue.put.remote(1)
        with pytest.raises(raykeep.RaykeepError, match="only a later call, such as put"):
            ray.get(got)
        assert ray.get(queue.polls.remote()) == 1
    assert incidents(run_dir, "actor") == []
