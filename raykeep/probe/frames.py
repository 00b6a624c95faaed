"""Reads the stacks of this process's threads and tasks, and finds the user's line in a stack."""

import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Collection, Sequence
from functools import cache
from types import FrameType
from typing import Any

Stack = Sequence[FrameType]  # the innermost first

_RAYKEEP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_WITH_ACTORS = os.path.join(_RAYKEEP, "recipes"), os.path.join(_RAYKEEP, "integrations")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
# As py-spy writes a frame, and as faulthandler does.
_FRAME = re.compile(r'^\s+(\S+) \((.+):(\d+)\)$|^\s+File "(.+)", line (\d+) in (\S+)', re.MULTILINE)
_DEEPEST = 40


def of_thread(ident: int | None) -> Stack:
    innermost = sys._current_frames().get(ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def of_coroutine(coroutine: Any) -> Stack:
    """Follow a suspended coroutine down to what it awaits, which `Task.get_stack` does not."""
    frames = []
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames[::-1]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def waits_in_ray(stack: Stack) -> bool:
    """Say whether the innermost code, apart from the standard library and raykeep, is Ray's."""
    for frame in stack:
        if package_of(frame) == "ray":
            return True
        if not is_plumbing(frame.f_code.co_filename):
            break
    return False


def is_rays_or_pythons(frame: FrameType) -> bool:
    return package_of(frame) == "ray" or package_of(frame) in sys.stdlib_module_names


def as_text(title: str, stack: Stack) -> str:
    """Write a stack as py-spy does."""
    lines = [f"    {f.f_code.co_name} ({f.f_code.co_filename}:{f.f_lineno})" for f in stack]
    if len(lines) > _DEEPEST:
        lines[_DEEPEST // 2 : -_DEEPEST // 2] = ["    ..."]
    return "\n".join([title, *lines])


def of_other_threads(shown: Collection[int | None]) -> list[str]:
    """Write the stacks of the threads that are not `shown`, nor raykeep's or Ray's own."""
    return [
        as_text(f"Thread {each.name}", of_thread(each.ident))
        for each in threading.enumerate()
        if each.ident not in shown and is_the_users(each)
    ]


def is_the_users(thread: threading.Thread) -> bool:
    return not thread.name.startswith(("raykeep", "ray_", "Dummy-"))


def users_place(stacks: str) -> str:
    """Return the innermost function that is the user's own, as "name (file:line)".

    Where there is none, a library's will do. Of several threads the first counts that has either.
    """
    for thread in re.split(r"\n(?=\S)", stacks):
        frames = [m.group(1, 2, 3) if m[1] else m.group(6, 4, 5) for m in _FRAME.finditer(thread)]
        if frames := [each for each in frames if not is_plumbing(each[1])]:
            name, file, line = min(frames, key=lambda each: _is_a_librarys(each[1]))
            return f"{name} ({file}:{line})"
    return ""


def _is_a_librarys(file: str) -> bool:
    return file.startswith(_RAYKEEP) or _INSTALLED.search(file) is not None


@cache
def is_plumbing(file: str) -> bool:
    """Say whether a file is of Python, of Ray or of raykeep's core."""
    if file.startswith(_RAYKEEP):
        return not file.startswith(_WITH_ACTORS)
    if installed := _INSTALLED.search(file):
        return installed[1] == "ray"
    return file.startswith((_STANDARD_LIBRARY, "<frozen"))
