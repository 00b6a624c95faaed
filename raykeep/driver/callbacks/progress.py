"""What a run prints: a bar on a terminal, and plain lines elsewhere. All on standard error."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 1.0
_VALUES_SHOWN = 3
_BAR = "step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def say(text: str) -> None:
    with suppress(OSError):  # a closed terminal or pipe is no reason to stop
        tqdm.write(text, file=sys.stderr)
        sys.stderr.flush()


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._total = done, total
        self._started = time.monotonic()
        self._said_at = -_SECONDS_BETWEEN_LINES
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(initial=done, total=total, bar_format=_BAR, dynamic_ncols=True)

    def show(self, done: int, values: Mapping[str, Any]) -> None:
        numbers = [f"{key} {v:.3g}" for key, v in values.items() if isinstance(v, int | float)]
        text = ", ".join(numbers[:_VALUES_SHOWN])
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
            return
        elapsed = time.monotonic() - self._started
        if done == self._total or elapsed - self._said_at >= _SECONDS_BETWEEN_LINES:
            self._said_at = elapsed
            left = tqdm.format_interval(elapsed / (done - self._first) * (self._total - done))
            say(", ".join(filter(None, [f"step {done}/{self._total}", f"{left} left", text])))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
