"""Follows the steps that a guarded job prints, for `status`, the panel and the count of losses."""

import time
from collections import deque
from dataclasses import replace
from itertools import pairwise

from raykeep.diagnose.log_progress import STEP
from raykeep.diagnose.step_counts import StepCounts
from raykeep.store.supervision import Progress
from raykeep.supervisor.output import Output

MOST_READ, _RECENT = 16 << 10, 50


class ProgressWatch:
    def __init__(self, output: Output) -> None:
        self._output, self._read = output, output.count
        self._unfinished = ""
        self._progress = Progress()
        self._reports: deque[tuple[float, int]] = deque(maxlen=_RECENT)  # the time and the count
        self.counts = StepCounts()

    def update(self, most: int = MOST_READ) -> Progress:
        """Read the new output, or the `most` bytes at its end."""
        text, self._read = self._output.since(self._read, most)
        progress, now = self._progress, time.time()
        if text:
            progress = replace(progress, output_at=now)
        text, self._unfinished = self._unfinished + text, ""
        # A line may arrive in parts, but a bar has no line break at its end.
        at = max(text.rfind("\n"), text.rfind("\r")) + 1
        if "%|" not in text[at:] and len(text) - at < MOST_READ:
            text, self._unfinished = text[:at], text[at:]
        self.counts.read(text, now)
        if (count := self.counts.steps) is not None:
            is_of_an_epoch = count.earlier_rounds or (
                count.name != STEP and count.epoch is not None
            )
            is_a_total = count.total and count.total >= count.last and not is_of_an_epoch
            progress = replace(progress, step=count.last, steps=count.total if is_a_total else None)
        if progress.step and progress.step != self._progress.step:
            self._reports.append((now, progress.step))
            gaps = [(b - a, last - first) for (a, first), (b, last) in pairwise(self._reports)]
            rises = [(seconds, steps) for seconds, steps in gaps if steps > 0]
            pace = sum(s for s, _ in rises) / sum(n for _, n in rises) if rises else None
            longest = max((seconds for seconds, _ in gaps), default=None)
            progress = replace(progress, step_at=now, step_seconds=pace, longest_gap=longest)
        self._progress = progress
        return progress
