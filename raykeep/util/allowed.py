"""Lets a dataclass declare on each field which values it allows, and has msgspec check them.

A field is declared as `steps: Annotated[int, at_least(1)]`. Its type stays a plain one, so that
OmegaConf can still read the class.
"""

import inspect
import sys
from dataclasses import is_dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from raykeep.errors import RaykeepError
from raykeep.util.log import ignoring

_LARGEST = sys.float_info.max
Positive = Annotated[float, Meta(gt=0, le=_LARGEST)]
Name = Annotated[str, Meta(pattern=r"\S")]


class Allowed:
    """The values that fit any of msgspec's `types`. `words` names them in a message."""

    def __init__(self, words: str, *types: Any) -> None:
        self.words, self._types = words, types

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the words alone, since msgspec's constraints cannot be pickled.

        A subclass that Ray pickles by value takes its inherited fields along. It is still checked
        by the base class, which the other process imports.
        """
        return str, (self.words,)

    def admits(self, value: object) -> bool:
        value = float(value) if isinstance(value, float) else value  # msgspec refuses NumPy's
        for each in self._types:
            with ignoring(msgspec.ValidationError):
                msgspec.convert(value, each)
                return True
        return False


def at_least(least: int) -> Allowed:
    return Allowed(f"at least {least}", Annotated[float, Meta(ge=least, le=_LARGEST)])


def below(limit: int) -> Allowed:
    return Allowed(f"below {limit}", Annotated[int, Meta(lt=limit)])


def one_of(*choices: str) -> Allowed:
    return Allowed(" or ".join(choices), Literal[choices])


def check_fields(section: Any, prefix: str = "") -> None:
    """Refuse a value that its field does not allow, here or in a dataclass inside.

    What a base class allows still holds where a subclass gives the field another default.
    """
    for cls in reversed(type(section).__mro__):
        for name, hint in inspect.get_annotations(cls).items():
            if is_dataclass(type(value := getattr(section, name, None))):
                check_fields(value, f"{prefix}{name}.")
            kind, *notes = get_args(hint) if hasattr(hint, "__metadata__") else [hint]
            if value is None and (kind is Any or type(None) in get_args(kind)):
                continue
            for note in notes:
                if isinstance(note, Allowed) and not note.admits(value):
                    raise RaykeepError(f"{prefix}{name} must be {note.words}, not {value!r}")
