"""Shows a function each file that this thread opens for writing, before it is opened."""

import builtins
import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def before_writes(look: Callable[[str, bool], None]) -> Iterator[None]:
    """`look` gets the real path and whether the file would be emptied. It may raise.

    It sees Python's `open`, which NumPy and `pathlib` use too. An audit hook would see more, but
    can never be removed, and slows every call of `id`.
    """
    thread, original, is_over = threading.get_ident(), builtins.open, False

    def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(file, str | bytes | os.PathLike)
        if not is_over and is_path and {*mode} & {*"wax+"} and threading.get_ident() == thread:
            look(os.path.realpath(os.fsdecode(file)), "w" in mode)
        return original(file, mode, *args, **kwargs)

    before, builtins.open, io.open = io.open, guarded, guarded
    try:
        yield
    finally:
        builtins.open, io.open, is_over = original, before, True  # a module may have kept it
