"""A ledger of pretend GPU memory, shared by a job's processes, with vLLM's and FSDP's rules.

A GPU has 100 units. Each process notes what it holds in a file, which counts while it lives. A
broken rule raises as the real one does, and goes to the file `broken`, as a restart may hide it.
"""

import fcntl
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch

SIZE = 100
# A rank: its shards and optimizer; and in all as it loads, computes, or gathers for a push.
RESIDENT, LOADING, COMPUTING, GATHERING = 30, 60, 60, 55
WEIGHTS, KV_CACHE = 10, 40  # of an engine, whose share is their sum
PROFILE_SECONDS = 0.3


def _of_the_device(name, default):
    """It lies in torch, where raykeep does not keep it, as it would a variable of this module."""

    def read(_):
        return getattr(torch.cuda, f"pretend_{name}", default)

    return property(read, lambda _, value: setattr(torch.cuda, f"pretend_{name}", value))


class Process:
    gpus, held = _of_the_device("gpus", ()), _of_the_device("held", {})
    expands = _of_the_device("expands", default=False)

    @property
    def folder(self):
        (folder := Path(os.environ["FAULTS"], "gpus")).mkdir(exist_ok=True)
        return folder

    def free(self):
        used = dict.fromkeys(self.gpus, 0)
        for path in self.folder.glob("*.json"):
            gpus, amount, born = json.loads(path.read_text())
            if _birth_of(int(path.stem)) == born:
                used |= {gpu: used[gpu] + amount for gpu in gpus if gpu in used}
        return [SIZE - each for each in used.values()]

    @contextmanager
    def _locked(self):
        with (self.folder / "lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def broken(self, error):
        with (self.folder.parent / "broken").open("a") as file:
            print(repr(error), file=file)
        raise error

    def hold(self, what, **amounts):
        with self._locked():
            held = self.held | amounts
            more, free = sum(held.values()) - sum(self.held.values()), min(self.free())
            if more > free:
                text = f"CUDA out of memory. Tried to allocate {more} {what}, and {free} are free"
                self.broken(torch.OutOfMemoryError(text))
            self.held = held
            (draft := self.folder / f"{os.getpid()}").write_text(
                json.dumps([self.gpus, sum(held.values()), _birth_of(os.getpid())])
            )
            draft.rename(draft.with_suffix(".json"))

    def use(self, what, amount):
        """As torch's allocator does, a rank keeps the most that it has needed."""
        self.hold(what, tensors=RESIDENT, cache=max(self.held.get("cache", 0), amount - RESIDENT))

    def empty_cache(self):
        if "cache" in self.held:
            self.hold("to free the cache", cache=0)

    def start_an_engine(self):
        with self._locked():
            free = self.free()
        if min(free) < WEIGHTS + KV_CACHE:
            text = f"Free memory on device ({min(free)}) on startup is less than desired"
            self.broken(ValueError(text))
        self.hold("to load an engine", weights=WEIGHTS)
        time.sleep(PROFILE_SECONDS)
        with self._locked():
            if (now := [each + WEIGHTS for each in self.free()]) != free:
                self.broken(AssertionError(f"Error in memory profiling: {free} became {now}"))
        self.hold("for the KV cache", kv_cache=KV_CACHE)


def _birth_of(pid):
    """Tells a living process from an earlier one with its id. None for one that is dead."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]


this_process = Process()
