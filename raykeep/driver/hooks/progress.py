"""Shows the loop's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from raykeep.driver.console import say
from raykeep.driver.hooks.base import Loop, RunHook

_SECONDS_BETWEEN_LINES = 1.0
_VALUES_SHOWN = 3
_BAR = "step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


class Progress(RunHook):
    def __init__(self) -> None:
        self._started = 0.0
        self._said_at = -_SECONDS_BETWEEN_LINES
        self._bar: tqdm[Any] | None = None

    def on_loop_start(self, loop: Loop) -> None:
        self._started = time.monotonic()
        if loop.show_progress and loop.first < loop.total and sys.stderr.isatty():
            self._bar = tqdm(
                initial=loop.first, total=loop.total, bar_format=_BAR, dynamic_ncols=True
            )

    def after_step(self, loop: Loop, finished: int, row: Mapping[str, Any]) -> None:
        first, total, is_shown = loop
        if not is_shown:
            return
        numbers = [f"{key} {v:.3g}" for key, v in row.items() if isinstance(v, int | float)]
        text = ", ".join(numbers[:_VALUES_SHOWN])
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
            return
        elapsed = time.monotonic() - self._started
        if finished == total or elapsed - self._said_at >= _SECONDS_BETWEEN_LINES:
            self._said_at = elapsed
            left = tqdm.format_interval(elapsed / (finished - first) * (total - finished))
            say(", ".join(filter(None, [f"step {finished}/{total}", f"{left} left", text])))

    def on_loop_end(self) -> None:
        if self._bar is not None:
            self._bar.close()
