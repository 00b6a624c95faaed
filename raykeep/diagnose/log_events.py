"""Picks out of a log's lines the events that may be part of a death, and the job's progress."""

import re
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import islice

from raykeep.diagnose.log_lines import Line, lines_of
from raykeep.diagnose.signatures import Sign, Weight, signs

_MOST_OF_A_KIND = 10
_MOST_SHAPES = 2000
_NUMBERS = re.compile(r"(?<![Ee]rrno )(?<![#\d])[1-9]\d*")
_STEPS_TO_SURVIVE = 2  # another rank may finish one more

_RANK = re.compile(
    r"\[(?:rank|default)[ :]*(\d+)\]|\b(?:local_)?rank\s*[:= ]\s*(\d+)|\btasks? (\d+):"
    r"|\bprocess (\d+) terminated|\[\d+,(\d+)\]<std|worker[_ -]?(?:tp)?(\d+)\b|^\s*(\d+): ",
    re.IGNORECASE,
)
_ACTOR = re.compile(
    r"\((\w[\w./-]*)(?: \w+=?\d+)* pid=\d+|class_name: (\w+)|\bname=(\w+)\.\w+, pid="
)
_STEP = re.compile(
    r"(?:(?<![a-z_])|global_)(?:step|iter|iteration)s?['\"]?[ :=_/\[]{1,4}(\d{1,9})\b(?!\.\d)"
    r"|checkpoint-(\d{1,9})\b",
    re.IGNORECASE,
)
_BAR = re.compile(r"([^|\]]{0,60}?)\s*\d+%\|[^|]*\|\s*(\d{1,9})/\d+ \[")
_NOT_TRAINING = re.compile(
    r"load|fetch|map|filter|process|eval|valid|test|sanity|shard|captur|writ|generat|token|\.\w",
    re.IGNORECASE,
)
_FINISHED = re.compile(
    r"training (?:is |has |was )?(?:complete|finished|done|ended)(?!.{0,12}(?:epoch|batch))"
    r"|(?:finished|completed) training(?!.{0,12}(?:epoch|step|batch))"
    r"|trainer\.fit.? stopped|['\"]train_runtime['\"]|exits successfully|job '\S+' succeeded"
    r"|finished with exit code 0",
    re.IGNORECASE,
)
# A job's script may print the others whatever became of the job.
_SURELY_FINISHED = re.compile(r"saved|stopped|runtime|success|succeeded|code 0|forget", re.I)
_EXCEPTION = re.compile(
    r"(?:(?:[A-Za-z_][\w<>]*\.)*(?:[A-Z]\w*)?(?:Error|Exception|StopIteration)(?:\(\w+\))?"
    r"|(?:[a-z_]\w*\.)+[A-Z]\w+)(?:: |:?$)"
)
_WRAPPER = re.compile(
    r"RayTaskError|CalledProcessError|ProcessRaised|RemoteTraceback|NCCL|nccl"
    r"|BrokenPipe|EOFError|Connection reset"
)
_SAMPLE = re.compile(
    r"\b(?:samples?|prompts?|completions?|responses?|generat(?:ed|ion)|question|answer|assistant)"
    r"\b[\w #\[\]]{0,12}[:=]",
    re.IGNORECASE,
)
_HANDLED = re.compile(r"\b(?:retrying|will retry|skipping|skipped|ignoring|ignored)\b", re.I)
_SHUTTING_DOWN = re.compile(
    r"closing signal|killing subprocess|forcefully|terminating process \d+|^srun: terminating", re.I
)
# Ray and vLLM print these when a job that has finished ends its workers.
_NOISY_END = re.compile(r"SIGTERM received at|receives a SIGTERM|proc \S+ died unexpectedly")
_MAY_MATTER = re.compile(
    r"err|exc|sig|kill|oom|mem|exit|code|cancel|time|dead|die|node|fail|unable|space|quota|resour"
    r"|open|seg|term|abort|hang|interr|nvrm|gpu|preempt|fault|corrupt|\(\)|stop|raylet|stuck|alloc"
    r"|reset|block|illegal|floating|usage|smash|pids|peer|worker|status|\.[A-Z]\w+(?::| |$)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Event:
    sign: Sign
    line: str
    rank: int | None
    actor: str | None
    step: int | None  # the last that the log showed before it
    saving: bool
    number: int  # of its line among those that were read
    traceback: int  # how many had begun before it


@dataclass
class LogEvents:
    """One log's events, since the job last showed that it was alive."""

    events: list[Event] = field(default_factory=list)
    survived: list[Event] = field(default_factory=list)  # the last ones that it went on after
    step: int | None = None
    finished: str | None = None  # the line that says so, if no event follows
    lines: int = 0


class EventReader:
    def __init__(self) -> None:
        self.story = LogEvents()
        self._counters: dict[str, int] = {}
        self._harmless: set[str] = set()
        self._advances = 0
        self._saving = False
        self._shutting_down = False
        self._in_other_failures = False
        self._summary_rank: int | None = None
        self._tracebacks = 0
        self._margin: str | None = None  # the shape of what stood before the last "Traceback"
        self._ignoring = self._in_thread = False

    def read(self, passage: str) -> None:
        window: deque[Line] = deque()
        for line in lines_of(passage):
            window.append(line)
            if len(window) == 3:
                self._see(window.popleft(), window)
        while window:
            self._see(window.popleft(), window)

    def _see(self, line: Line, following: deque[Line]) -> None:
        self.story.lines += 1
        line = self._without_margin(line)
        progressed = self._follow_progress(line)
        if not self._follow_structure(line) and (sign := self._sign(line, following)):
            self._add(sign, line)
        elif (finished := _FINISHED.search(line.text)) and not _is_quoted(line, finished.start()):
            doubtful = any(each.sign.weight is not Weight.HINT for each in self.story.events)
            if self._advances or not doubtful or _SURELY_FINISHED.search(line.text):
                self._went_on()
                self.story.finished = line.whole
        elif progressed:
            self.story.finished = None
            self._advances += 1
            if self._advances >= _STEPS_TO_SURVIVE:
                self._went_on()

    def _went_on(self) -> None:
        story = self.story
        story.survived, story.events = story.events or story.survived, []
        self._shutting_down = self._in_other_failures = False

    def _without_margin(self, line: Line) -> Line:
        """Strip an unknown log collector's prefix, which a traceback's first line shows."""
        if (at := line.whole.find("Traceback (most recent call last)")) >= 0:
            self._tracebacks += 1
            known = line.text.startswith("Traceback") or _is_quoted(line, at - len(line.prefix))
            self._margin = None if known else _shape(line.whole[:at])
        elif self._margin and _shape(line.whole[: len(self._margin)]) == self._margin:
            return Line(line.whole, line.whole[len(self._margin) :].lstrip())
        return line

    def _follow_progress(self, line: Line) -> bool:
        counts = [("step", int(m[1] or m[2])) for m in [_STEP.search(line.whole)] if m]
        if counts and line.text.startswith(("File ", "slurmstepd", "srun")):
            return False
        bars = _BAR.findall(line.whole) if "%|" in line.whole and not counts else []
        counts += [("bar", int(n)) for label, n in bars if not _NOT_TRAINING.search(label[-30:])]
        progressed = False
        for kind, count in counts:
            progressed |= count > self._counters.get(kind, -1)
            self._counters[kind] = self.story.step = count
        if re.search(r"(?i)\bsaving\b", line.text[:200]):
            self._saving = True
        elif progressed or "saved" in line.text:
            self._saving = False
        return progressed

    def _follow_structure(self, line: Line) -> bool:
        """Returns whether the line is no event, whatever it says."""
        text, events = line.text, self.story.events
        if text.startswith(("Failures:", "Other Failures:", "Root Cause")):
            self._in_other_failures = "Failures" in text and bool(events)
        elif self._in_other_failures and text.startswith(("=====", "*****")):
            self._in_other_failures = False
        elif match := re.match(r"rank\s*: (\d+) \(local_rank", text):
            self._summary_rank = int(match[1])
        elif text.startswith("Exception ignored"):
            self._ignoring = True
        elif text.startswith(("Exception in thread", "Error in atexit", "--- Logging error")):
            self._in_thread = True
        elif text.startswith(("During handling of the above", "The above exception was the")):
            # Code raises and catches many exceptions on its way to the one that matters.
            rank = _rank_in(line.prefix)
            last = next((n for n in reversed(range(len(events))) if events[n].rank == rank), None)
            if last is not None and (sign := events[last].sign).cause == "exception":
                events[last] = replace(events[last], sign=sign._replace(weight=Weight.HINT))
        else:
            is_code = text.startswith(("File ", "raise ", "except ", "#", "export ", "$ "))
            self._shutting_down |= bool(_SHUTTING_DOWN.search(text))
            return is_code or self._in_other_failures
        return True

    def _sign(self, line: Line, following: deque[Line]) -> Sign | None:
        # Most lines differ from earlier ones only in their numbers.
        shape = _NUMBERS.sub(
            "1", " ".join([line.text, *(each.whole for each in islice(following, 1))])
        )
        is_exception, sign = bool(_EXCEPTION.match(line.text)), None
        if shape not in self._harmless and _MAY_MATTER.search(shape):
            sign = _wrapped_sign(line, following, is_exception)
            if sign is None and len(self._harmless) < _MOST_SHAPES and not any(signs(shape)):
                self._harmless.add(shape)
        if is_exception and sign is None:
            weak = self._in_thread or _WRAPPER.search(line.text[:120]) or _HANDLED.search(line.text)
            sign = Sign("exception", Weight.HINT if weak else Weight.ROOT, 0)
        if is_exception:
            ignoring, self._ignoring, self._in_thread = self._ignoring, False, False
            return None if ignoring else sign
        return None if sign is None or _HANDLED.search(line.text) else sign

    def _add(self, sign: Sign, line: Line) -> None:
        story = self.story
        if story.finished and _NOISY_END.search(line.text):
            return
        in_summary = line.text.startswith(("exitcode", "traceback"))
        reports_first = in_summary or "exitcode" in line.text or "return code" in line.text
        ended = sign.cause in ("terminated", "interrupted", "hangup", "killed")
        if ended and self._shutting_down and not reports_first and sign.weight is not Weight.PROOF:
            sign = sign._replace(weight=Weight.HINT)  # the launcher is ending the others
        rank = self._summary_rank if in_summary else _rank_in(line.prefix)
        rank = _rank_in(line.text[:300]) if rank is None else rank
        actor = next(
            (name for m in [_ACTOR.search(line.whole)] if m for name in m.groups() if name), None
        )
        event = Event(
            sign, line.whole, rank, actor, story.step, self._saving, story.lines, self._tracebacks
        )
        self._advances, story.finished = 0, None
        if sum(each.sign[:2] == sign[:2] for each in story.events) < _MOST_OF_A_KIND:
            story.events.append(event)


def _wrapped_sign(line: Line, following: deque[Line], is_exception: bool) -> Sign | None:
    rest = [each.whole.lstrip() for each in following]
    sign = _first_sign(line, line.text, is_exception)
    if sign is None or sign.weight is Weight.EFFECT:
        # The message may have been wrapped, at a space or anywhere.
        for joint in (" ", "") if rest else ():
            whole = _first_sign(line, joint.join([line.text, *rest]), is_exception)
            if whole and not _EXCEPTION.match(rest[0]) and whole.start < len(line.text):
                own = (s.cause for each in following for s in signs(each.text))
                sign = sign if whole.cause in own else whole
    return sign


def _first_sign(line: Line, text: str, is_exception: bool) -> Sign | None:
    for sign in signs(text):
        # A scheduler's word may come in JSON, and an exception's message may quote a tool's.
        if is_exception or not _is_quoted(Line(line.whole, text), sign.start):
            return sign
    return None


def _is_quoted(line: Line, at: int) -> bool:
    """Say whether a match is model output, a setting, or someone's words about a message."""
    before = line.text[: max(at, 0)]
    in_quotes = (
        before.count('"') % 2 or before.count("`") % 2 or re.search(r"[=:(,] ?'[^']*$", before)
    )
    return bool(in_quotes or _SAMPLE.search(before) or _SAMPLE.search(line.prefix))


def _rank_in(text: str) -> int | None:
    match = _RANK.search(text)
    return int(next(each for each in match.groups() if each)[:9]) if match else None


def _shape(text: str) -> str:
    return re.sub(r"[0-9a-f]", "0", text)
