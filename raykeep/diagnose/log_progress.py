"""Reads a job's progress from its output: its step counters, and whether a line is news."""

import re
from collections.abc import Iterator

from raykeep.diagnose.log_lines import Line, lines_of
from raykeep.diagnose.signatures import signs

STEP = "step"  # the label of a counter that is no progress bar

_STEP = re.compile(
    r"(?:(?<![a-z_])|global_)(?:step|iter|iteration)s?['\"]?[ :=_/\[]{1,4}(\d{1,9})\b(?!\.\d)"
    r"|checkpoint-(\d{1,9})\b|\bE=\d+ B=(\d{1,9})\b|\bupdates=(\d{1,9}) epoch=",  # Sockeye
    re.IGNORECASE,
)
_A_SETTING = re.compile(
    r"(?i)\b(?:total|max(?:imum)?|num(?:ber of)?|every|warm-?up|accum[a-z]*)\b[\w -]{0,25}$"
)
_A_LINE_OF_A_BANNER = re.compile(r"(?i)[^=]*[a-z] (?:step|iter|iteration)s = [\d,]+\s*")
_BAR = re.compile(r"([^|\]]{0,60}?)\s*\d+%\|[^|]*\|\s*(\d{1,9})/(\d{1,12}) \[([^\]]{0,60})")
_NOT_TRAINING = re.compile(
    r"load|fetch|map|filter|process|eval|\bval|test|sanity|shard|captur|writ|generat|token"
    r"|dataset|predict|\.[a-z]",
    re.IGNORECASE,
)
_NOT_STEPS = re.compile(r"(?:examples?|rows?|files?|B)/s|s/ ?(?:examples?|rows?|files?)")
# Such a line names a step that was done before.
LOOKS_BACK = re.compile(
    r"resum|restor|load(?:ed|ing)\b|continu|skip|already|stopp|training (?:complete|finished)"
    r"|checkpoint-\d|train_runtime",
    re.IGNORECASE,
)
# What differs between two lines that say "still waiting".
_TIMES = re.compile(
    r"[IWEF]?\d[\d/T_ -]{0,20}\d:\d\d(?::\d\d)?(?:[.,]\d+)?|\d:\d\d|\b1\d{9}(?:\.\d+)?\b"
    r"|[\d.]+ ?(?:m?s|secs?|seconds?|m|mins?|minutes?|h|hours?|it/s|s/it)(?![a-z])"
    r"|(?:repeated|attempt|retry|try|elapsed|waited|waiting(?: for)?|heartbeat|pid)\W{1,3}[\d.]+",
    re.IGNORECASE,
)
_REMEMBERED = 10_000


def step_in(line: Line) -> re.Match[str] | None:
    """Find a count of steps in words. Its number is the match's last group."""
    match = _STEP.search(line.whole)
    if match is None or line.text.startswith(("File ", "slurmstepd", "srun")):
        return None
    is_a_setting = _A_SETTING.search(line.whole[: match.start()][-50:])
    return None if is_a_setting or _A_LINE_OF_A_BANNER.fullmatch(line.whole) else match


def bars_in(line: Line) -> list[tuple[str, int, int]]:
    """Return the label, the count and the total of each bar that may be of the training."""
    return [
        (label.strip(), int(count), int(total))
        for label, count, total, rate in (_BAR.findall(line.whole) if "%|" in line.whole else [])
        if not (_NOT_TRAINING.search(label[-30:]) or _NOT_STEPS.search(rate))
    ]


def counters_in(line: Line) -> list[tuple[str, int]]:
    """Return the line's count of steps, or else those of its training bars with their labels."""
    if match := step_in(line):
        return [(STEP, int(match[match.lastindex or 0]))]
    return [(label, count) for label, count, _ in bars_in(line)]


def steps_done(output: str) -> Iterator[tuple[str, int]]:
    """Yield each count of steps with its line, unless that only names one to resume from."""
    for line in lines_of(output):
        if (counters := counters_in(line)) and not LOOKS_BACK.search(line.whole):
            yield from ((line.whole, count) for _, count in counters)


def shows_a_step(output: str) -> bool:
    return any(count for _, count in steps_done(output))


class Novelty:
    """Tells progress from a job that only repeats itself, as a stuck one often does."""

    def __init__(self) -> None:
        self._seen: set[int] = set()  # since a counter last rose
        self._counters: dict[str, int] = {}

    def has_news(self, output: str) -> bool:
        if output.strip() and not re.search(r"[\r\n]", output):  # a line of dots, say
            return True
        found = False
        for line in lines_of(output):
            for label, count in counters_in(line):
                label = re.sub(r"\d+", "", label[-30:])
                if count > self._counters.get(label, -1):
                    self._seen.clear()
                self._counters[label] = count
            if (key := hash(_TIMES.sub("", line.whole))) not in self._seen:
                self._seen.add(key)
                found = found or all(sign.cause != "hang" for sign in signs(line.text))
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        return found
