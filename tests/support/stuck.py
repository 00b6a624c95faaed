"""Servers that hang once in a chosen way, in a chain as verl's are: a prompt, then its reward."""

import asyncio
import re
import socket
import time

import raykeep


def sleeps():
    time.sleep(1000)


def reads_a_socket():
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def holds_the_gil():
    re.match("(a+)+$", "a" * 60 + "b")


def spins():
    while True:
        sum(range(1000))


async def awaits():
    await asyncio.Event().wait()


async def blocks_the_loop():
    time.sleep(1000)


async def hang(how, once):
    """Hang, unless the file `once` shows that this has been done."""
    if how is None or (once is not None and once.exists()):
        return
    if once is not None:
        once.touch()
    if asyncio.iscoroutinefunction(function := globals()[how]):
        await asyncio.wait([asyncio.ensure_future(function())])
    else:
        await asyncio.get_running_loop().run_in_executor(None, function)


class Reward(raykeep.KeptActor):
    async def score(self, value, how=None, once=None):
        await hang(how, once)
        return 2 * value

    async def health(self):
        return time.time()


class Checker(raykeep.KeptActor):
    """A journalled actor, whose calls do not overlap."""

    def score(self, value, how=None, once=None):
        if how is not None and not once.exists():
            once.touch()
            globals()[how]()
        return 2 * value

    def save(self, path, seconds):
        with path.open("wb", buffering=0) as file:
            for _ in range(4 * seconds):
                file.write(bytes(1 << 14))
                time.sleep(0.25)


def computes(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(1000))


class Agent(raykeep.KeptActor):
    def __init__(self):
        self.is_open = asyncio.Event()

    async def prompt(self, reward, *arguments):
        return await reward.score.remote(*arguments)

    async def paused(self):
        await self.is_open.wait()
