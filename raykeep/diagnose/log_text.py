"""Reads a log of any size in fixed memory: all of its end, and from the rest what may matter."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ahocorasick_rs import BytesAhoCorasick

from raykeep.diagnose.log_lines import LONGEST
from raykeep.diagnose.signatures import KEYWORDS
from raykeep.errors import RaykeepError
from raykeep.util.text import decoded

_CHUNK = 1 << 20
_END = 1 << 18  # read whole
_BEFORE, _AFTER = 300, 700  # characters around a keyword
# How many places are read for each keyword. A word on every line must not drown a rare one.
_ALLOWANCE, _REFILL, _CHUNKS_TO_REFILL = 100, 4, 32
_COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_WIDE_TEXT = re.compile(r"(?:[^\0-\x08\ufffd]\0{1,3}){4,}")  # UTF-16 or 32; its NULs are no holes
_SAMPLE = 1 << 16  # characters in which holes are counted
_KEYWORDS = [each.encode() for each in KEYWORDS]


def passages(stream: IO[bytes], name: str, notes: list[str]) -> Iterator[str]:
    """Yield the text that is worth reading, in order. `notes` gets what is wrong with the file."""
    held, allowance = "", dict.fromkeys(_KEYWORDS, _ALLOWANCE)
    for n, piece in enumerate(decoded(_chunks(stream, name, notes))):
        if n == 0 and _is_binary(piece):
            raise RaykeepError(f"{name} is a binary file, and not a log")
        # A crash or a rotation can leave a hole of NULs. Without them, the ASCII of UTF-32 and of
        # UTF-16 with no byte-order mark is plain text too.
        held += piece.replace("\0", "")
        if len(held) >= _END + _CHUNK:
            cut = len(held) - _END
            cut = max(held.rfind(end, cut - LONGEST, cut) for end in "\n\r") + 1 or cut
            # A keyword may lie across the cut, in a line that goes on and on.
            yield from _excerpts(held[: cut + (0 if held[cut - 1] in "\r\n" else 100)], allowance)
            held = held[cut:]
        if n % _CHUNKS_TO_REFILL == 0:
            allowance = {key: max(left, _REFILL) for key, left in allowance.items()}
    for n, part in enumerate(re.split(rf"(?<![^\r\n])([^\r\n]{{{8 * LONGEST},}})", held)):
        if n % 2:
            yield from _excerpts(part, dict.fromkeys(_KEYWORDS, _ALLOWANCE))
        else:
            yield part


def _is_binary(start: str) -> bool:
    """Say whether a file that begins so has many control characters, many holes, or only NULs."""
    text, sample = start.replace("\0", ""), start[:_SAMPLE]
    has_holes = len(re.findall(r"\0+", _WIDE_TEXT.sub("", sample))) * 50 > len(sample)
    has_controls = len(_CONTROL.findall(text)) * 25 > len(text)
    return has_holes or has_controls or (not text and len(start) < _CHUNK)


def _excerpts(text: str, allowance: dict[bytes, int]) -> Iterator[str]:
    """Yield both ends, which show the job's progress, and the lines around each keyword."""
    spans = [(0, 1), (len(text) - _BEFORE, len(text))]
    searched = text.encode("ascii", "replace").lower()  # one byte for each character
    wanted = [keyword for keyword, left in allowance.items() if left]
    read_to = [0] * len(wanted)
    finder = BytesAhoCorasick(wanted) if wanted else None
    for index, at, _ in finder.find_matches_as_indexes(searched) if finder else ():
        if at >= read_to[index] and allowance[wanted[index]]:
            allowance[wanted[index]] -= 1
            read_to[index] = at + _AFTER
            spans.append((at - _BEFORE, at + _AFTER))
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        # Whole lines, unless they are very long.
        start = max(start, 0)
        start = text.rfind("\n", max(start - _AFTER, 0), start) + 1 or start
        stop = text.find("\n", stop, stop + _AFTER) + 1 or stop
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return (text[start:stop] for start, stop in merged)


def _chunks(stream: IO[bytes], name: str, notes: list[str]) -> Iterator[bytes]:
    """Yield the log decompressed."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.peek(8)
    opener: Any = next((o for magic, o in _COMPRESSED.items() if head.startswith(magic)), None)
    source = opener(buffered) if opener else buffered
    gathered, total = bytearray(), 0
    try:
        while data := source.read1(_CHUNK):
            gathered += data
            total += len(data)
            if len(gathered) >= _CHUNK:
                yield bytes(gathered)
                gathered.clear()
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if not total:
            raise RaykeepError(f"cannot read {name}: {error}") from error
        notes.append(f"{name} could be read only in part: {error}")
    yield bytes(gathered)
