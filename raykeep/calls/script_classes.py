"""Unpickles an instance of a class from the user's script as that same class.

Such classes are pickled by value. After a resume the copy would differ from the script's own class:
`isinstance` would fail, and an enum's members would no longer be themselves.
"""

import functools
import io
import sys
from typing import Any

from ray import cloudpickle

from raykeep.util import pickling

_found: dict[str, type] = {}


class ByValuePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """cloudpickle, with raykeep's own classes and functions written by their stored names."""

    def reducer_override(self, value: Any) -> Any:
        reduced = pickling.reduce_by_name(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def by_value(cls: type) -> bytes:
    stream = io.BytesIO()
    ByValuePickler(stream, protocol=5).dump(cls)
    return stream.getvalue()


def is_script_class(value: object) -> bool:
    return (
        isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__
    )


@functools.cache
def reduce_class(cls: type) -> tuple[Any, ...]:
    _found.setdefault(cls.__qualname__, cls)
    return _script_class, (cls.__qualname__, by_value(cls))


def _script_class(qualname: str, pickled: bytes) -> type:
    """Find the script's class of that name, and fall back on the stored copy."""
    own: Any = sys.modules["__main__"]
    for part in qualname.split("."):
        own = getattr(own, part, None)
    if is_script_class(own):
        return own  # type: ignore[no-any-return]
    if qualname not in _found:
        # In a worker, the script's classes arrived with the actor's, and no module lists them.
        _found[qualname] = _among_all_classes(qualname) or pickling.loads(pickled)
    return _found[qualname]


def _among_all_classes(qualname: str) -> type | None:
    pending: list[type] = [object]
    seen = set()
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.pop())
        for cls in subclasses:
            if cls.__qualname__ == qualname and is_script_class(cls):
                return cls
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
    return None
