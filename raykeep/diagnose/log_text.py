"""Reads a log of any size in fixed memory: all of its end, and from the rest what may matter."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ahocorasick_rs import BytesAhoCorasick

from raykeep.diagnose.log_lines import LONGEST
from raykeep.diagnose.signatures import KEYWORDS
from raykeep.errors import RaykeepError

_CHUNK = 1 << 20
_END = 1 << 18  # read whole
_BEFORE, _AFTER = 300, 700  # bytes around a keyword
# How many places are read for each keyword. A word on every line must not drown a rare one.
_ALLOWANCE, _REFILL, _CHUNKS_TO_REFILL = 100, 4, 32
_COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_CONTROL = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_KEYWORDS = [each.encode() for each in KEYWORDS]


def passages(stream: IO[bytes], name: str, notes: list[str]) -> Iterator[str]:
    """Yield the text that is worth reading, in order. `notes` gets what is wrong with the file."""
    held, allowance = b"", dict.fromkeys(_KEYWORDS, _ALLOWANCE)
    for n, chunk in enumerate(_chunks(stream, name, notes)):
        held += chunk
        if len(held) >= _END + _CHUNK:
            cut = len(held) - _END
            cut = max(held.rfind(end, cut - LONGEST, cut) for end in (b"\n", b"\r")) + 1 or cut
            # A keyword may lie across the cut, in a line that goes on and on.
            yield from _excerpts(held[: cut + (0 if held[cut - 1] in b"\r\n" else 100)], allowance)
            held = held[cut:]
        if n % _CHUNKS_TO_REFILL == 0:
            allowance = {key: max(left, _REFILL) for key, left in allowance.items()}
    for n, part in enumerate(re.split(rb"(?<![^\r\n])([^\r\n]{%d,})" % (8 * LONGEST), held)):
        if n % 2:
            yield from _excerpts(part, dict.fromkeys(_KEYWORDS, _ALLOWANCE))
        else:
            yield part.decode(errors="replace")


def _excerpts(data: bytes, allowance: dict[bytes, int]) -> Iterator[str]:
    """Yield both ends, which show the job's progress, and the lines around each keyword."""
    spans = [(0, 1), (len(data) - _BEFORE, len(data))]
    wanted = [keyword for keyword, left in allowance.items() if left]
    read_to = [0] * len(wanted)
    finder = BytesAhoCorasick(wanted) if wanted else None
    for index, at, _ in finder.find_matches_as_indexes(data.lower()) if finder else ():
        if at >= read_to[index] and allowance[wanted[index]]:
            allowance[wanted[index]] -= 1
            read_to[index] = at + _AFTER
            spans.append((at - _BEFORE, at + _AFTER))
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        # Whole lines, unless they are very long.
        start = max(start, 0)
        start = data.rfind(b"\n", max(start - _AFTER, 0), start) + 1 or start
        stop = data.find(b"\n", stop, stop + _AFTER) + 1 or stop
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return (data[start:stop].decode(errors="replace") for start, stop in merged)


def _chunks(stream: IO[bytes], name: str, notes: list[str]) -> Iterator[bytes]:
    """Yield the log decompressed, in UTF-8 or any encoding that agrees with it about ASCII."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    head = buffered.peek(8)
    opener: Any = next((o for magic, o in _COMPRESSED.items() if head.startswith(magic)), None)
    source = opener(buffered) if opener else buffered
    pieces = _pieces(source, name, notes)
    first = next(pieces, b"")
    encoding = _wide_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None

    def narrow(data: bytes) -> bytes:
        return decoder.decode(data).encode() if decoder else data

    first = narrow(first)
    text = first.replace(b"\0", b"")  # a crash or a rotation can leave a hole in a log
    scattered_nulls = len(re.findall(rb"\0+", first[:65536])) * 50 > len(first[:65536]) > 0
    controls = len(text) - len(text.translate(None, _CONTROL))
    if controls * 25 > len(text) or scattered_nulls or 0 == len(text) < len(first) < _CHUNK:
        raise RaykeepError(f"{name} is a binary file, and not a log")
    yield first
    yield from map(narrow, pieces)


def _pieces(source: Any, name: str, notes: list[str]) -> Iterator[bytes]:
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


def _wide_encoding(data: bytes) -> str | None:
    """Name the encoding if it is UTF-16 or UTF-32."""
    if (marked := json.detect_encoding(data)) in ("utf-16", "utf-32"):
        return marked
    # With no byte-order mark, its guess from four bytes would take a hole for UTF-32.
    even, odd = data[:4000:2], data[1:4000:2]
    for low, high, name in ((even, odd, "utf-16-le"), (odd, even, "utf-16-be")):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.05 * len(low):
            return name
    return None
