"""Recognises the objects that stand for something outside the script, and so are not its state.

They are connections, threads, locks, files for writing and handles of actors, and any object of a
library that holds one: a progress bar, a tracker, a client. Each launch makes its own.
"""

import asyncio
import concurrent.futures
import enum
import io
import logging
import mmap
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.process
import multiprocessing.synchronize
import os
import queue
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ray.actor import ActorHandle

from raykeep.calls.handle import GroupHandle, Handle
from raykeep.checkpoint.stateful import is_stateful
from raykeep.state import adapters
from raykeep.util.imported import imported
from raykeep.util.log import ignoring

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_RESOURCES = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.local),
    *(socket.socket, subprocess.Popen, mmap.mmap, asyncio.AbstractEventLoop, type(os.environ)),
    *(multiprocessing.connection.Connection, multiprocessing.process.BaseProcess),
    *(multiprocessing.synchronize.SemLock, ActorHandle, Handle, GroupHandle),
)
# These have a lock, and yet hold the script's own values.
_UNDER_WAY = (
    concurrent.futures.Future,
    asyncio.Future,
    multiprocessing.pool.AsyncResult,
    queue.Queue,
)
_LOGGING = logging.Logger, logging.Handler, logging.LoggerAdapter
_MOST_OBJECTS = 500


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running any of its code."""
    found = dict(object.__getattribute__(value, "__dict__")) if type(value).__dictoffset__ else {}
    for cls in type(value).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member).__name__ == "member_descriptor":
                with ignoring(AttributeError):
                    found[name] = member.__get__(value)
    return found


def is_mutable(value: Any) -> bool:
    """Say whether it matters that two names are for this one object, and not for equal ones."""
    cls: Any = type(value)
    if cls in (dict, list, set, deque):
        return True
    is_code = issubclass(cls, type | FunctionType | ModuleType | enum.Enum)
    is_code = is_code or (callable(value) and "__wrapped__" in attributes_of(value))
    return not is_code and (
        cls.__hash__ is None or (bool(cls.__dictoffset__) and cls.__eq__ is object.__eq__)
    )


def is_loader(value: Any) -> bool:
    data = imported("torch.utils.data")
    return data is not None and issubclass(type(value), data.DataLoader)


def is_file(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO)


def _is_resource(value: Any) -> bool:
    if is_file(value):
        with ignoring(OSError, ValueError):  # it is closed
            return bool(value.writable() or not value.seekable())
        return "r" not in str(getattr(value, "mode", ""))
    return issubclass(type(value), _RESOURCES) or type(value).__module__ == "sqlite3"


def is_outside(value: Any, is_own: Callable[[type], bool]) -> bool:
    """`is_own` tells the script's classes, whose instances are looked into whatever they hold."""
    cls = type(value)
    if _is_resource(value) or issubclass(cls, _LOGGING):
        return True
    if issubclass(cls, (*_UNDER_WAY, dict, list, tuple, set, deque)):
        return False
    pending, seen = deque([value]), set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        if (cls := type(each := pending.popleft())) in ATOMS or id(each) in seen:
            continue
        seen.add(id(each))
        if _is_resource(each):
            return True
        if issubclass(cls, dict | list | tuple | set):
            members = dict.values(each) if issubclass(cls, dict) else each
            pending += list(members) if len(each) < _MOST_OBJECTS else ()
        elif not (is_own(cls) or _answers_for_itself(each)):
            pending += attributes_of(each).values()
    return False


def _answers_for_itself(value: Any) -> bool:
    if issubclass(type(value), (type, ModuleType, FunctionType, Iterator, *_LOGGING)):
        return True
    return is_stateful(value) or is_loader(value) or adapters.for_generator(value) is not None
