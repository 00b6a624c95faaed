"""Turns the bytes of a user's file into text: data, a config or a log.

The rule is that of web browsers: a file is UTF-8, unless its byte-order mark says UTF-16. Nothing
is guessed from the content, as a wrong guess would change a prompt in silence.
"""

import codecs
import io
from collections.abc import Iterable, Iterator

import webencodings

from raykeep.errors import RaykeepError

_DAMAGE = "\udfff"  # half of a surrogate pair, which no sound file decodes to
_FAULTS = {_DAMAGE: "not UTF-8; save it as that", "\0": "it has a NUL byte; save it as UTF-8"}
codecs.register_error(__name__, lambda error: (_DAMAGE, error.end))


def decoded(chunks: Iterable[bytes], errors: str = "replace") -> Iterator[str]:
    """Return the text piece by piece. `errors` is as for `bytes.decode`."""
    pieces: Iterator[str] = webencodings.iter_decode(chunks, webencodings.UTF8, errors)[0]
    return pieces


def sound_text(source: str, chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield the text with `\\n` for every line end, and refuse by its line what is not text."""
    line, line_ends = 1, io.IncrementalNewlineDecoder(None, translate=True)
    for piece in map(line_ends.decode, decoded(chunks, errors=__name__)):
        for mark, fault in _FAULTS.items():
            if (at := piece.find(mark)) >= 0:
                line += piece.count("\n", 0, at)
                raise RaykeepError(f"{source}, line {line}: {fault}")
        line += piece.count("\n")
        yield piece
    yield line_ends.decode("", final=True)
