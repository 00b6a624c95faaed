"""With this folder in PYTHONPATH, a trainer for CUDA, DeepSpeed's kernels and NCCL runs on CPUs.

`environment` in `tests/support/cpu_job.py` gives the variables that go with it.
"""

import importlib.machinery
import importlib.util
import os
import sys

import cpu_libraries  # noqa: F401

for _plugin in os.environ.get("ON_CPU_PLUGINS", "").split():
    importlib.import_module(_plugin)

_later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
if _next := importlib.machinery.PathFinder.find_spec(__name__, _later):
    _next.loader.exec_module(importlib.util.module_from_spec(_next))
