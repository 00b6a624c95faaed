"""Puts `parent.py` before a worker on a cluster that raykeep did not start.

The actor's runtime environment has this folder first in PYTHONPATH. Unlike a `py_executable`, that
leaves the choice of Python to the node, and to pip, uv or conda in the user's own environment.
"""

import os
import runpy
import sys
from importlib.machinery import PathFinder


def _main() -> None:
    here = os.path.dirname(__file__)
    at, path = sys.path.index(here), os.environ["PYTHONPATH"]
    del sys.path[at]
    if path.endswith(f"{here}{os.pathsep}") and sys.path[at] == os.getcwd():
        del sys.path[at]  # the node has no PYTHONPATH, and an empty entry means the working folder
    if any(each.startswith("--node-manager-port") for each in sys.argv):  # and not a launcher
        others = (each for each in path.split(os.pathsep) if each not in ("", here))
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
        parent = runpy.run_path(os.path.join(os.path.dirname(here), "parent.py"))
        if parent["is_needed"]():
            parent["fork_the_worker"]()
    if (shadowed := PathFinder.find_spec("sitecustomize")) and shadowed.loader:
        shadowed.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _main()
