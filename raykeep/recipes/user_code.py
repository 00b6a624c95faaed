"""Imports a function that a config names as `FILE.py:NAME` or `MODULE:NAME`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def is_file(where: str) -> bool:
    return where.endswith(".py")


def function_in(module: ModuleType, where: str, name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise LookupError(f"{where} has no function {name}")
    return function


def module_for_this_process(where: str) -> ModuleType:
    """Import a file under a name of its own, so that it may be called anything."""
    if not is_file(where):
        return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    if (module := sys.modules.get(key := f"reward_file_{abs(hash(path))}")) is None:
        sys.path.append(str(path.parent))  # for what lies beside it
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[key] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


def module_for_all_processes(where: str) -> ModuleType:
    """Import a file by its name, as the actors will when they unpickle one of its classes."""
    path = Path(where).expanduser().resolve()
    if (folder := str(path.parent if is_file(where) else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if not is_file(where):
        return importlib.import_module(where)
    spec = None if "." in path.stem else importlib.util.find_spec(path.stem)
    if spec is None or Path(spec.origin or "").resolve() != path:
        found = (spec and spec.origin) or "nothing"
        raise ImportError(f"`import {path.stem}` finds {found}; give this file another name")
    return importlib.import_module(path.stem)


def described(error: BaseException) -> str:
    """Return the error in one line, with the last place in its traceback that is not raykeep's."""
    hidden = f"{Path(__file__).parents[1]}/", f"{Path(importlib.__file__).parent}/", "<frozen"
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(hidden)
    ]
    place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"
