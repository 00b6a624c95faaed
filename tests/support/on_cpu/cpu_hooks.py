"""Patches a module when it is first imported, and counts the passes of named points in a job."""

import functools
import os
import signal
import sys
import time
from importlib.machinery import PathFinder

_patches = {}


def after_import(name):
    """A decorator for a function that is to be called with that module."""
    return lambda patch: _patches.setdefault(name, []).append(patch) or patch


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _patches or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for patch in _patches[name]:
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def before(owner, name, action):
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def point(name):
    """Count a pass over all processes, as a line of that file in the folder ON_CPU_MARKS.

    With ON_CPU_KILL=save:1,driver:3, the process that makes such a pass gets SIGKILL. A replay
    counts too, so each kill comes once. ON_CPU_HOLD is alike, but there the process makes the file
    `held-NAME:COUNT`, and waits until the test has removed it.
    """
    if not (folder := os.environ.get("ON_CPU_MARKS")):
        return
    line = f"{time.time():017.3f}\n"
    with open(os.path.join(folder, name), "a") as marks:
        marks.write(line)
        marks.flush()
        this = f"{name}:{marks.tell() // len(line)}"
    if this in os.environ.get("ON_CPU_KILL", "").split(","):
        os.kill(os.getpid(), signal.SIGKILL)
    if this in os.environ.get("ON_CPU_HOLD", "").split(","):
        with open(held := os.path.join(folder, f"held-{this}"), "w"):
            while os.path.exists(held):
                time.sleep(0.05)
