"""The order in which a rollout server lets calls reach its engine, with no Ray and no verl."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from raykeep import RaykeepError
from raykeep.integrations.verl.rollout_server import server_class

NOTED = "launch_server", "sleep", "wake_up", "abort_all_requests", "resume_generation", "load"


def noting(name):
    async def method(self, **_):
        self.calls.append(name)

    return method


class Engine:
    def __init__(self, calls, may_finish):
        self.calls, self.may_finish = calls, may_finish

    async def generate(self):
        self.calls.append("generate")
        await self.may_finish.wait()


for each in NOTED:
    setattr(Engine, each, noting(each))


@pytest.fixture
def play(monkeypatch):
    """Runs a script on a colocated server, and returns the calls that have reached its engine."""

    def run(script, *, has_restarted=False):
        async def main():
            server = server_class(Engine)(Engine, True, calls, may_finish := asyncio.Event())
            await server.launch_server()
            await asyncio.wait_for(script(server, may_finish), 60)

        context, calls = SimpleNamespace(was_current_actor_reconstructed=has_restarted), []
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        asyncio.run(main())
        return " ".join(calls)

    return run


async def push(server):
    if not await server.expect_push():
        await server.start_asleep()
    assert await server.begin_push()
    await server.wake_up()
    await server.serve()


async def begun(call):
    task = asyncio.ensure_future(call)
    for _ in range(20):
        await asyncio.sleep(0)
    return task


def test_it_finishes_its_requests_before_it_makes_way_and_holds_new_ones(play):
    async def script(server, may_finish):
        await push(server)
        first, making_way = await begun(server.generate()), await begun(server.make_way())
        second = await begun(server.generate())
        assert not making_way.done()
        may_finish.set()
        await asyncio.gather(first, making_way)
        assert (second.done(), await server.needs_the_driver()) == (False, True)
        await push(server)
        await second

    assert play(script) == "launch_server sleep wake_up generate sleep wake_up generate"


def test_an_engine_that_has_made_way_is_resumed_only_after_its_next_push(play):
    async def script(server, _):
        await push(server)
        await server.abort_all_requests()
        await server.make_way()
        await server.resume_generation()
        await push(server)

    assert play(script).endswith("abort_all_requests sleep wake_up resume_generation")


def test_a_push_that_a_ranks_death_has_overtaken_does_not_open_it(play):
    async def script(server, _):
        await server.expect_push()
        await server.begin_push()
        await server.make_way()
        await server.serve()
        request = await begun(server.generate())
        assert (request.done(), await server.was_pushed()) == (False, False)
        request.cancel()

    assert play(script) == "launch_server sleep"


def test_a_restarted_one_starts_its_engine_only_for_a_push(play):
    async def script(server, _):
        await asyncio.gather(server.start_asleep(), server.sleep(), server.abort_all_requests())
        assert await server.begin_push() is None
        with pytest.raises(RaykeepError, match="load has reached a server that has just restarted"):
            await server.load()
        await push(server)
        await server.load()

    assert play(script, has_restarted=True) == "launch_server sleep wake_up load"
