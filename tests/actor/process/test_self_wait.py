"""An `async` call that waits for a later call to its own actor, and slow ones that do not."""

import asyncio
import time

import pytest
import ray

import raykeep
from raykeep.actor.process.self_wait import unless_stuck
from tests.support.runs import incidents

LOOK = 0.05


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
        await asyncio.sleep(6 * LOOK)

    async def counts_its_tries(self):
        tries = 0
        while not self.items and (tries := tries + 1) < 100:
            await asyncio.sleep(0.002)

    async def watches_the_clock(self):
        end = time.monotonic() + 6 * LOOK
        while not self.items and time.monotonic() < end:
            await asyncio.sleep(0.002)

    async def has_a_timeout(self):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(self.queue.get(), 6 * LOOK)

    async def awaits_a_thread(self):
        await asyncio.to_thread(time.sleep, 6 * LOOK)

    async def awaits_its_own_task(self):
        async def set_later():
            await asyncio.sleep(6 * LOOK)
            self.event.set()

        task = asyncio.create_task(set_later())
        await self.event.wait()
        await task


def play(method):
    async def main():
        await unless_stuck(getattr(Waits(), method)(), method, lambda names: "put", LOOK)
        return "returned"

    return asyncio.run(main())


@pytest.mark.parametrize("method", ["polls", "awaits_a_queue", "awaits_an_event"])
def test_a_wait_that_only_a_later_call_can_end_is_an_error(method):
    with pytest.raises(raykeep.RaykeepError, match=rf'{method} waits.*put.*recovery="restart"'):
        play(method)


@pytest.mark.parametrize(
    "method",
    [
        *("sleeps", "counts_its_tries", "watches_the_clock"),
        *("has_a_timeout", "awaits_a_thread", "awaits_its_own_task"),
    ],
)
def test_a_slow_call_is_left_alone(method):
    assert play(method) == "returned"


def test_the_actor_goes_on_after_that_error(cluster, run_dir, timeouts):
    timeouts(overdue=0.5)
    with raykeep.start(run_dir):
        queue = raykeep.wrap(Waits, transient=("queue", "event")).remote()
        got = queue.polls.remote()
        queue.put.remote(1)
        with pytest.raises(raykeep.RaykeepError, match="only a later call, such as put"):
            ray.get(got)
        assert ray.get(queue.polls.remote()) == 1
    assert incidents(run_dir, "actor") == []
