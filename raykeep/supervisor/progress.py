"""Follows the steps that a guarded job prints, for `status` and the panel."""

import re
import time
from collections import deque
from dataclasses import replace
from itertools import pairwise

from raykeep.diagnose.log_progress import steps_done
from raykeep.store.supervision import Progress
from raykeep.supervisor.output import Output

_MOST_READ, _RECENT = 16 << 10, 50


class ProgressWatch:
    def __init__(self, output: Output) -> None:
        self._output, self._read = output, output.count
        self._progress = Progress()
        self._reports: deque[tuple[float, int]] = deque(maxlen=_RECENT)  # the time and the count
        self._has_begun_again = False  # as a count does in each epoch

    def update(self) -> Progress:
        text, self._read = self._output.since(self._read, _MOST_READ)
        progress, now = self._progress, time.time()
        if text:
            progress = replace(progress, output_at=now)
        for line, count in steps_done(text):
            self._has_begun_again |= count < (progress.step or 0)
            total = re.search(rf"(?<![\d.]){count}(?: ?/ ?| of )(\d{{1,9}})\b", line)
            steps = int(total[1]) if total else progress.steps
            is_of_an_epoch = self._has_begun_again or re.match(r"(?i)\W*epoch", line)
            if steps is not None and (is_of_an_epoch or steps < count):
                steps = None
            progress = replace(progress, step=count, steps=steps)
        if progress.step and progress.step != self._progress.step:
            self._reports.append((now, progress.step))
            gaps = [(b - a, last - first) for (a, first), (b, last) in pairwise(self._reports)]
            rises = [(seconds, steps) for seconds, steps in gaps if steps > 0]
            pace = sum(s for s, _ in rises) / sum(n for _, n in rises) if rises else None
            longest = max((seconds for seconds, _ in gaps), default=None)
            progress = replace(progress, step_at=now, step_seconds=pace, longest_gap=longest)
        self._progress = progress
        return progress
