"""Strips a log's lines of colours, prefixes, markup and wrapping."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from raykeep.util.log import ignoring

LONGEST = 2000

_ESCAPES = re.compile(
    r"\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)?"
    r"|(?:\x1b|\^\[|\\x1b|\\033|\\u001b|#033|\u241b|\ufffd)\[[0-9;?]{0,30}[A-Za-z]"
    r"|\[(?:\d{1,2}(?:;\d{1,3}){0,5})m"  # the same, with its escape lost in a paste
)
_TAGS = re.compile(r"</?(?:pre|code|span|div|p|td|tr|blockquote|details|summary)\b[^<>]{0,300}>")
_PASTED = str.maketrans("\xa0\u2018\u2019\u201c\u201d", " ''\"\"", "\0\u200b\ufeff")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")

_CARETS = re.compile(r"\s+[~^]+")
_BEGINS = re.compile(
    r'Traceback \(most|  File "|[\w.]*[A-Z]\w+(?:Error|Exception)(?::|$)|\s+[~^]+$'
)

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_LEVEL = r"(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)"
_PREFIX = re.compile(
    r"\s*(?:"
    + "|".join(
        [
            r"\([^()]{0,80}\bpid=\d+[^()]{0,40}\)|\(raylet[^()]{0,40}\)",  # Ray and vLLM
            r".{0,200}?\d+(?:/\d+|it) \[\d[\d:]*[<,][^\]]{0,200}\]|\^C",  # a bar left unfinished
            r"\[(?![Ee]rrno|enforce|\d+\]\s*[+-]?\s+(?:\d+ )?[A-Za-z]+\s{2})[^\[\]]{0,120}\](?:<std\w+>)?:?",
            rf"\d{{4}}[-/]\d\d[-/]\d\d[T _]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?:?(?: std(?:out|err) [FP]\b)?",
            rf"[IWEF]\d{{4}} {_CLOCK}(?: +\d+)?(?: \S+:\d+\])?",  # glog
            rf"(?:\d\d-\d\d )?{_CLOCK}",
            rf"[A-Z][a-z]{{2}} [ \d]\d {_CLOCK} \S+ [\w.@-]+(?:\[\d+\])?:|kernel:",  # syslog
            rf"(?:- [\w.]+ )?- {_LEVEL} -|{_LEVEL}\b(?::[\w.]+:| \S+:\d+ --|(?!:))",
            r"\S{1,60} (?=\[(?:default|rank)\d+\]:)",  # any launcher's, before torchrun's
            r"[\w./-]{1,60}\s*\|(?=\s)",  # docker compose, loguru
            r"\d{1,5}:(?=\s)|[a-z][a-z.-]*\d[\w.-]*:(?=\s)|[\d.]{7,15}:(?=\s)",  # srun -l, pdsh
            r'"(?=[^"]*$)',  # a quotation of several lines
            r"[>|\u2502]+|`+|std(?:out|err):",
        ]
    )
    + ")"
)


class Line(NamedTuple):
    whole: str
    text: str  # without its prefixes

    @property
    def prefix(self) -> str:
        return self.whole[: len(self.whole) - len(self.text)]


def printable(text: str) -> str:
    """Make text safe to show in a terminal."""
    return _UNPRINTABLE.sub(" ", _ESCAPES.sub("", text))


def lines_of(text: str) -> Iterator[Line]:
    text = _TAGS.sub("", re.sub(r"<br\s*/?>", "\n", text))
    if re.search(r"&(?:quot|#x?\d+|lt|gt|nbsp);", text):
        text = html.unescape(text)
    raw = re.split(r"\r\n|[\n\r]", text.translate(_PASTED))
    for line in _unwrapped([_ESCAPES.sub("", each) for outer in raw for each in _unboxed(outer)]):
        whole = line.rstrip().removesuffix("`").rstrip("` \u2502")
        if len(whole) > LONGEST:
            whole = f"{whole[: LONGEST // 2]} ... {whole[-LONGEST // 2 :]}"
        at = 0
        for _ in range(10):
            if (match := _PREFIX.match(whole, at)) is None:
                break
            at = match.end()
        if len(whole) > 3:
            yield Line(whole, whole[at:].lstrip())


def _unboxed(line: str) -> list[str]:
    """Return the lines in a log collector's JSON record. Other JSON stays as it is."""
    if line.startswith("{") and line.rstrip().endswith("}"):
        with ignoring(ValueError, RecursionError):
            record = json.loads(line)
            keys = "log", "message", "msg", "MESSAGE", "textPayload", "exc_info", "exception"
            if texts := [record[key] for key in keys if isinstance(record.get(key), str)]:
                return [each for text in texts for each in re.split(r"[\r\n]+", text)]
    return [line]


def _unwrapped(lines: list[str]) -> Iterator[str]:
    """Undoes a terminal's wrapping, which shows as several lines of the greatest length."""
    lengths = Counter(map(len, lines))
    width = max(lengths)
    # Lines may be equally long by chance, as a traceback's source line and its carets are.
    full = {
        n
        for n, line in enumerate(lines[:-1])
        if len(line) == width and not _CARETS.fullmatch(line) and not _BEGINS.match(lines[n + 1])
    }
    # Rows of a table and progress lines are of one length too, but each begins like the last.
    continued = [n for n in full if _shape(lines[n]) != _shape(lines[n + 1])]
    if not 40 <= width <= 250 or len(continued) < max(2, len(full) // 2):
        yield from lines
        return
    joined = ""
    for n, line in enumerate(lines):
        joined += line
        if n not in full:
            yield joined
            joined = ""
    yield joined


def _shape(line: str) -> str:
    return re.sub(r"\d", "0", line[:12])
