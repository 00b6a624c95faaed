"""Stores a pickle with each secret's name in the place of its value, and puts today's value back.

So journals, checkpoints and the mirror hold no key, and a rotated one takes effect wherever the
state has a copy. Nothing is unpickled here. The stored bytes are no pickle until they are resolved.
"""

import io
import marshal
import pickle
import pickletools
import re
import secrets
import struct
from collections import defaultdict
from typing import Any, TypeVar

from raykeep.errors import Refused
from raykeep.redaction import known
from raykeep.redaction.recognising import HIDDEN, Grade, Secret, shaped_in
from raykeep.util.log import ignoring

Data = TypeVar("Data", bytes, bytes | bytearray | memoryview)
_START = b"\0raykeep secret\0"
_REFERENCE = re.compile(re.escape(_START) + rb"(\d+)\0([^\0]*)\0")  # its length, and its names
_AS_AN_ARGUMENT = "a secret among the arguments of __init__"
_MOST_ARGUMENTS = 8  # any more are a data set's examples
_LONG_FORMS: dict[type, bytes] = {
    str: pickle.BINUNICODE8,
    bytes: pickle.BINBYTES8,
    bytearray: pickle.BYTEARRAY8,
}


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # as pickle does


def _holds(data: bytes | bytearray | memoryview, part: bytes) -> bool:
    """A view has no `in` for several bytes, and may be too large to copy."""
    return bool(re.search(re.escape(part), data)) if isinstance(data, memoryview) else part in data


def by_value() -> dict[bytes, list[str]]:
    """Return the names of each secret that is stored by reference, the longest secret first."""
    names = defaultdict[bytes, list[str]](list)
    for each in reversed(known.current()):
        if each.is_distinctive:
            names[_encoded(each.value)].append(each.name)
    return dict(sorted(names.items(), key=lambda item: -len(item[0])))


def learn_from_arguments(pickled: bytes, actor: str | None = None) -> None:
    """Take what has a secret's shape among an actor's arguments, which each launch gives again.

    The driver, whose variables may get a copy of one, says which `actor` they are of.
    """
    if not pickled:  # it is large, and lies outside
        return
    texts = (arg for _, arg, _ in pickletools.genops(pickled) if isinstance(arg, str))
    named = {each.value for each in known.current() if not each.name.startswith(_AS_AN_ARGUMENT)}
    shaped = dict.fromkeys(text[s.start : s.end] for text in texts for s in shaped_in(text))
    found = [each for each in shaped if not any(each in other for other in named)]
    if len(found) > _MOST_ARGUMENTS:
        return
    name = _AS_AN_ARGUMENT if actor is None else f"{_AS_AN_ARGUMENT} of {actor}"
    known.adopt(Secret(f"{name} ({n})", v, Grade.CERTAIN) for n, v in enumerate(found))


def referring(pickled: Data) -> Data:
    """Return the pickle as it is stored. One without a secret is not copied."""
    for value, names in by_value().items():
        if _holds(pickled, value):
            reference = b"%b%d\0%b\0" % (_START, len(value), _encoded("\1".join(names)))
            pickled = bytes(pickled).replace(value, reference)
    return pickled


def resolved(stored: Data) -> Data:
    """Undo `referring`, with the values that those names have now."""
    if not _holds(stored, _START):
        return stored
    values = {each.name: each.value for each in known.current()}
    of_other_length: dict[bytes, tuple[str, bytes]] = {}  # a stand-in, its name and the value
    stand_ins: dict[bytes, bytes] = {}

    def of_the_old_length(found: re.Match[bytes]) -> bytes:
        names = found[2].decode(errors="surrogatepass").split("\1")
        value, length = _encoded(_value_of(names, values)), int(found[1])
        if len(value) == length:
            return value
        stand_in = stand_ins.setdefault(found[0], secrets.token_urlsafe(length)[:length].encode())
        of_other_length[stand_in] = names[0], value
        return stand_in

    pickled = _REFERENCE.sub(of_the_old_length, stored)
    for stand_in, (name, value) in of_other_length.items():
        pickled = _Resizer(name, stand_in, value).in_value(pickled)
    return pickled


def _value_of(names: list[str], values: dict[str, str]) -> str:
    if name := next((each for each in names if each in values), None):
        return values[name]
    if all(each.startswith(_AS_AN_ARGUMENT) for each in names):
        return HIDDEN  # the script's new arguments replace it, or the resume is refused for them
    wanted = " or ".join(each for each in names if not each.startswith(_AS_AN_ARGUMENT))
    raise Refused(
        f"the run's state holds the secret in {wanted}, which is stored by that name and is not "
        "given now. Give it again, with any value if the job no longer uses it"
    )


class _Resizer:
    """Replaces a text by one of another length, and corrects each length that is stored around it.

    Pickles hold other pickles as bytes, and fingerprints as marshalled bytes.
    """

    def __init__(self, name: str, old: bytes, new: bytes) -> None:
        self._name = name
        self._old = old
        self._new = new

    def in_value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.in_value, value))
        if isinstance(value, str):
            changed = _encoded(value).replace(self._old, self._new)
            return changed.decode(errors="surrogatepass")
        if not isinstance(value, bytes | bytearray) or self._old not in value:
            return value
        with ignoring(ValueError):
            if value.startswith(pickle.PROTO):
                return type(value)(self._in_pickle(bytes(value)))
        with ignoring(ValueError, EOFError, TypeError):
            if value[:1] in b"(u" and marshal.dumps(tree := marshal.loads(value), 2) == value:
                return marshal.dumps(self.in_value(tree), 2)
        with ignoring(UnicodeDecodeError):
            if value.decode().isprintable():
                return value.replace(self._old, self._new)
        raise Refused(
            f"the run's state holds the secret in {self._name} within binary data, where only one "
            f"of the same length fits: {len(self._old)} bytes"
        )

    def _in_pickle(self, pickled: bytes) -> bytes:
        codes, out = list(pickletools.genops(pickled)), io.BytesIO()
        ends = [at for _, _, at in codes[1:]]
        for (code, argument, start), end in zip(codes, [*ends, None], strict=True):
            if self._old in (part := pickled[start:end]) and type(argument) in _LONG_FORMS:
                changed = self.in_value(argument)
                data = _encoded(changed) if isinstance(changed, str) else changed
                part = _LONG_FORMS[type(argument)] + struct.pack("<Q", len(data)) + data
            if code.name != "FRAME":  # which has a length too, and may be left out
                out.write(part)
        return out.getvalue()
