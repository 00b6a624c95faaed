"""Picks out of a log's lines the events that may be part of a death, and the job's progress."""

import re
from dataclasses import replace

from raykeep.diagnose import log_sources
from raykeep.diagnose.log_lines import Line, lines_of
from raykeep.diagnose.log_progress import STEP, counters_in
from raykeep.diagnose.log_prose import HANDLED, is_quoted, is_suspect
from raykeep.diagnose.log_story import RECENT_LINES, Event, LogEvents, shape
from raykeep.diagnose.log_tracebacks import Fate, Traceback
from raykeep.diagnose.missing_commands import tells_of_one
from raykeep.diagnose.signatures import Sign, Weight, signs

_MOST_SHAPES = 2000
_NUMBERS = re.compile(r"(?<![Ee]rrno )(?<![#\d])[1-9]\d*")
_STEPS_TO_SURVIVE = 2  # another rank may finish one more
_MOST_PROCESSES = 1000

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
_SHUTTING_DOWN = re.compile(
    r"closing signal|killing subprocess|forcefully|terminating process \d+|^srun: terminating"
    r"|sigquit (?:from a child|received)",
    re.IGNORECASE,
)
# Ray and vLLM print these when a job that has finished ends its workers.
_NOISY_END = re.compile(r"SIGTERM received at|receives a SIGTERM|proc \S+ died unexpectedly")
_MAY_MATTER = re.compile(
    r"err|exc|sig|kill|oom|mem|exit|code|cancel|time|dead|die|node|fail|unable|space|quota|resour"
    r"|open|seg|term|abort|hang|interr|nvrm|gpu|preempt|fault|corrupt|\(\)|stop|raylet|stuck|alloc"
    r"|net/|nccl|sock|gloo|assert|schedul|placement|crash|cache|retry|balanc|barrier|detoken"
    r"|reset|block|illegal|floating|usage|smash|pids|peer|worker|status|\.[A-Z]\w+(?::| |$)",
    re.IGNORECASE,
)
_SAVING = re.compile(
    r"(?i)(?<!memory[ -])(?<!not )(?<!skip )(?<!skipping )(?<!finished )(?<!done )\bsaving\b"
    r"(?! (?:the )?(?:dataset|memory|logs?|metrics|samples|completions|activations))"
)
_CHAINED = re.compile("exception occurred:|following exception:|ray::")
_FRAME = re.compile(r'(?<=\S)  +File "[^"]+", line \d')


class EventReader:
    def __init__(self) -> None:
        self.story = LogEvents()
        self._counters: dict[str, int] = {}
        self._harmless: set[str] = set()
        self._advances = 0
        self._shutting_down = False
        self._in_other_failures = False
        self._summary_rank: int | None = None
        self._tracebacks = 0
        self._margin: str | None = None  # the shape of what stood before the last "Traceback"
        self._ignoring = self._in_thread = False
        self._open: dict[str | None, Traceback] = {}  # by process

    def read(self, passage: str) -> None:
        lines = list(lines_of(passage))
        for n, line in enumerate(lines):
            self._see(line, following=lines[n + 1 : n + 3])

    def _see(self, line: Line, following: list[Line]) -> None:
        self.story.lines += 1
        line = self._without_margin(line)
        progressed = self._follow_progress(line)
        is_code = self._follow_traceback(line)
        self.story.last_line = line.whole
        if progressed:
            self.story.missing = None
        elif not is_code and any(map(tells_of_one, {line.whole, line.text})):
            self.story.missing = self.story.lines, line.whole
        if not self._follow_structure(line, is_code) and (sign := self._sign(line, following)):
            self._add(sign, line)
        elif (finished := _FINISHED.search(line.text)) and not is_quoted(line, finished.start()):
            weights = (each.sign.weight for each in self.story.events)
            doubtful = any(each not in (Weight.HINT, Weight.WAIT) for each in weights)
            if self._advances or not doubtful or _SURELY_FINISHED.search(line.text):
                self._went_on()
                self.story.finished = line.whole
        elif progressed:
            self.story.finished = None
            self._advances += 1
            if self._advances >= _STEPS_TO_SURVIVE:
                self._went_on()
            else:
                self.story.process_went_on(log_sources.process_of(line))
        elif not (is_code or self._ignoring or _EXCEPTION.match(line.text)) and is_suspect(line):
            self.story.suspects.append((self.story.lines, line.whole))

    def _follow_traceback(self, line: Line) -> bool:
        """Return whether the line is a frame, or a frame's source."""
        text, number = line.text, self.story.lines
        begins = "Traceback (most recent" in text
        if not (begins or self._open or text.startswith('File "') or "ray::" in text):
            return False
        process = log_sources.process_of(line)
        self._open = {p: t for p, t in self._open.items() if number - t.last_line < RECENT_LINES}
        current, before = self._open.get(process), self.story.last_line
        if begins:
            chained_to = current if _CHAINED.search(before) else None
            current = Traceback.begun(f"{before} {text}", chained_to)
        elif current is None and (text.startswith('File "') or "ray::" in text):
            current = Traceback()  # whose beginning is cut off
        if current is None or len(self._open) > _MOST_PROCESSES:
            return False
        self._open[process] = current
        is_code = current.read(text) and line.prefix.endswith("  ") and not _EXCEPTION.match(text)
        if begins or is_code or "ray::" in text:
            current.last_line = number
        return is_code

    def _went_on(self) -> None:
        self.story.job_went_on()
        self._open = {}
        self._shutting_down = self._in_other_failures = False

    def _without_margin(self, line: Line) -> Line:
        """Strip an unknown log collector's prefix, which a traceback's lines show."""
        if (at := line.whole.find("Traceback (most recent call last)")) >= 0:
            self._tracebacks += 1
            known = line.text.startswith("Traceback") or is_quoted(line, at - len(line.prefix))
            self._margin = None if known else shape(line.whole[:at])
        elif self._margin and shape(line.whole[: len(self._margin)]) == self._margin:
            return Line(line.whole, line.whole[len(self._margin) :].lstrip())
        elif (frame := _FRAME.search(line.text)) and not is_quoted(line, frame.start()):
            at = len(line.prefix) + frame.start()  # in one whose beginning is cut off
            self._margin = shape(line.whole[:at])
            return Line(line.whole, line.whole[at:].lstrip())
        return line

    def _follow_progress(self, line: Line) -> bool:
        progressed = False
        for label, count in counters_in(line):
            kind = STEP if label == STEP else "bar"
            progressed |= count > self._counters.get(kind, -1)
            self._counters[kind] = self.story.step = count
        if _SAVING.search(line.text[:200]):
            self.story.saving = True
        elif progressed or "saved" in line.text:
            self.story.saving = False
        return progressed

    def _follow_structure(self, line: Line, is_code: bool) -> bool:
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
            process = log_sources.process_of(line)
            own = (n for n in reversed(range(len(events))) if events[n].process == process)
            if (last := next(own, None)) is not None:
                sign = events[last].sign
                if sign[:2] == ("exception", Weight.ROOT):
                    sign = sign._replace(weight=Weight.HINT)
                events[last] = replace(events[last], sign=sign, fate=Fate.FATAL)
        elif text.startswith("class_name: ") and events:  # of the actor that has just died
            events[-1] = replace(events[-1], actor=log_sources.dead_actor(text)[0])
        else:
            is_code |= text.startswith(("File ", "raise ", "except ", "#", "export ", "$ "))
            self._shutting_down |= bool(_SHUTTING_DOWN.search(text))
            return is_code or self._in_other_failures
        return True

    def _sign(self, line: Line, following: list[Line]) -> Sign | None:
        # Most lines differ from earlier ones only in their numbers.
        outline = _NUMBERS.sub("1", " ".join([line.text, *(each.whole for each in following[:1])]))
        is_exception, sign = bool(_EXCEPTION.match(line.text)), None
        if outline not in self._harmless and _MAY_MATTER.search(outline):
            sign = _wrapped_sign(line, following, is_exception)
            if sign is None and len(self._harmless) < _MOST_SHAPES and not any(signs(outline)):
                self._harmless.add(outline)
        if is_exception and sign is None:
            weak = self._in_thread or _WRAPPER.search(line.text[:120]) or HANDLED.search(line.text)
            sign = Sign("exception", Weight.HINT if weak else Weight.ROOT, 0)
        if is_exception:
            ignoring, self._ignoring, self._in_thread = self._ignoring, False, False
            return None if ignoring else sign
        return None if sign is None or HANDLED.search(line.text) else sign

    def _add(self, sign: Sign, line: Line) -> None:
        story = self.story
        if story.finished and _NOISY_END.search(line.text):
            return
        in_summary = line.text.startswith(("exitcode", "traceback"))
        reports_first = in_summary or "exitcode" in line.text or "return code" in line.text
        ended = sign.cause in ("terminated", "interrupted", "hangup", "killed")
        if ended and self._shutting_down and not reports_first and sign.weight is not Weight.PROOF:
            sign = sign._replace(weight=Weight.HINT)  # the launcher is ending the others
        event = self._event(sign, line)
        if in_summary:
            event = replace(event, rank=self._summary_rank)
        self._advances = 0
        story.add(event)

    def _event(self, sign: Sign, line: Line) -> Event:
        process, story = log_sources.process_of(line), self.story
        traceback = self._open.get(process, Traceback())
        is_raised = bool(_EXCEPTION.match(line.text))
        actor, call = log_sources.dead_actor(line.text)
        # Who tells of a death has not died itself.
        if sign.weight is Weight.EFFECT or sign.cause in ("ray_oom", "node_lost"):
            call = call or (traceback.remote_call if is_raised else None)
        elif is_raised and traceback.call:
            actor, call = traceback.actor, traceback.call
        else:
            actor = actor or log_sources.printing_actor(line)
        event = Event(
            sign,
            line.whole,
            log_sources.rank_of(line),
            actor,
            story.step,
            story.saving or (is_raised and traceback.is_saving),
            story.lines,
            self._tracebacks,
            process,
            call,
            service_error=traceback.service.error if is_raised else None,
        )
        return replace(event, fate=traceback.fate) if is_raised and event.may_be_survived else event


def _wrapped_sign(line: Line, following: list[Line], is_exception: bool) -> Sign | None:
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
        if is_exception or not is_quoted(Line(line.whole, text), sign.start):
            return sign
    return None
