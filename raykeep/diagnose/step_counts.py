"""Follows every counter in a job's output, and picks the one that counts its training steps."""

import re
from dataclasses import dataclass, replace

from raykeep.diagnose.log_lines import lines_of
from raykeep.diagnose.log_progress import LOOKS_BACK, STEP, bars_in, step_in

_OF_TRAINING = re.compile(r"(?i)^\W*$|train|step|epoch|iter|episode|loss|progress")
_AFTER_TRAINING_STEPS = re.compile(r"(?<![\w/])loss\b|train_runtime")
_OF_AN_EVALUATION = re.compile(r"(?i)(?:eval|valid|\bval\b|\btest)[\w/]*\W*$")
_EPOCH = re.compile(r"(?i)\b(?:epoch\W{0,3}|E=)(\d{1,9})(?![.\d])")
_MOST_COUNTERS = 200


@dataclass(frozen=True)
class Count:
    """What one counter has shown in one start of a job."""

    name: str  # `STEP`, or a bar's label and total
    first: int = 0  # above 0, since a bar shows 0 before it jumps to the step that it resumes at
    last: int = 0
    total: int | None = None
    has_shown_zero: bool = False
    stride: int | None = None  # its smallest rise
    earlier_rounds: int = 0  # the steps that it had counted each time that it began again
    first_epoch: int | None = None
    epoch: int | None = None
    first_at: float = 0.0
    last_at: float = 0.0
    largest_rise: int = 0

    @property
    def done(self) -> int:
        return self.earlier_rounds + self.last

    def after(self, count: int, epoch: int | None, now: float) -> "Count":
        """Return it with one more report. A rank that is a step behind does not set it back."""
        if not count:
            return replace(self, has_shown_zero=self.has_shown_zero or not self.last)
        new = replace(self, last=count, epoch=epoch, last_at=now)
        if not self.last:
            return replace(new, first=count, first_epoch=epoch, first_at=now)
        if (rise := count - self.last) > 0:
            stride, largest = min(rise, self.stride or rise), max(rise, self.largest_rise)
            return replace(new, stride=stride, largest_rise=largest)
        is_behind = self.name == STEP and epoch == self.epoch and -rise <= (self.stride or 1)
        return self if is_behind or not rise else replace(new, earlier_rounds=self.done)


class StepCounts:
    """A Trainer's bars for training and for evaluation both lack a label.

    So a bar that begins while another is under way is not the training's. Of two in a row, the
    training's is the one that a loss follows, and otherwise the later.
    """

    def __init__(self) -> None:
        self.counts: dict[str, Count] = {}
        self._bar: str | None = None  # the training's
        self._outermost: str | None = None  # the latest that began outside any other
        self._has_a_loss = False

    @property
    def steps(self) -> Count | None:
        """The counter of the training's steps, once it has counted one."""

        def trust(count: Count) -> tuple[bool, bool, bool, int]:
            may_be_a_setting = count.name == STEP and not count.stride and self._bar is not None
            is_named = count.name in (STEP, self._bar)
            return is_named, not may_be_a_setting, not count.earlier_rounds, count.last

        shown = (each for each in self.counts.values() if each.last)
        others = (each for each in shown if self._bar is None or each.name in (STEP, self._bar))
        return max(others, key=trust, default=None)

    @property
    def is_sure(self) -> bool:
        """Whether a word or a loss shows that `steps` is of the training."""
        return self._has_a_loss or (self.steps is not None and self.steps.name == STEP)

    def read(self, output: str, now: float) -> None:
        for line in lines_of(output):
            for label, count, total in bars_in(line):
                if not LOOKS_BACK.search(label):
                    self._on_a_bar(label, count, total, now)
            if (match := step_in(line)) and not LOOKS_BACK.search(line.whole):
                self._on_a_step(match, now)
            if self._outermost is not None and _AFTER_TRAINING_STEPS.search(line.whole):
                self._bar, self._has_a_loss = self._outermost, True

    def _on_a_step(self, match: re.Match[str], now: float) -> None:
        text = match.string
        if not _OF_AN_EVALUATION.search(text[: match.start()][-30:]):
            total = re.match(r"(?: ?/ ?| of )(\d{1,9})\b", text[match.end() :])
            self._add(STEP, int(match[match.lastindex or 0]), _number(total), text, now)

    def _on_a_bar(self, label: str, count: int, total: int, now: float) -> None:
        name = f"{re.sub(r'[^A-Za-z]+', ' ', label).strip()} /{total}"
        outer = self.counts.get(self._outermost or "")
        is_nested = outer is not None and outer.last != outer.total
        if _OF_TRAINING.search(label) and not is_nested and name not in self.counts:
            self._outermost = name
            self._bar = self._bar if self._has_a_loss else name
        self._add(name, count, total, label, now)

    def _add(self, name: str, count: int, total: int | None, text: str, now: float) -> None:
        if name in self.counts or name == STEP or len(self.counts) < _MOST_COUNTERS:
            new = self.counts.get(name, Count(name)).after(count, _number(_EPOCH.search(text)), now)
            self.counts[name] = replace(new, total=total or new.total)


def _number(match: re.Match[str] | None) -> int | None:
    return int(match[1]) if match else None
