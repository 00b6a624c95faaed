"""Installs launch's hook through PYTHONPATH, and then runs the user's own `sitecustomize`.

A Python that has raykeep installed has the hook already, from `raykeep-launch.pth`. This file
reaches the others too, and so can report one that cannot import raykeep. It may run on any Python.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _install() -> None:
    try:
        from raykeep.launch.hook import install
    except Exception as error:
        _report(error)
    else:
        install()


def _report(error: Exception) -> None:
    path = os.path.join(os.environ.get("RAYKEEP_SUPERVISOR", os.devnull), "supervisor", "hooks.log")
    if os.access(path, os.W_OK):
        with open(path, "a") as file:
            print("lacks", os.getpid(), sys.executable, f"({error})", file=file)


def _run_the_users_own() -> None:
    ours = os.path.join("raykeep", "launch", "site")
    sys.path[:] = [each for each in sys.path if not each.endswith(ours)]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "RAYKEEP_LAUNCH" in os.environ:
    _install()
_run_the_users_own()
