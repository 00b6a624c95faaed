"""Sets up the `raykeep` logger, and logs the errors that raykeep survives.

`info` follows each recovery stage by stage, and `debug` adds every error that is swallowed.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType

from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact

VARIABLE = "RAYKEEP_LOG_LEVEL"
_LEVELS = "debug", "info", "warning", "error"
_FORMAT = "%(asctime)s %(levelname)s %(name)s[%(process)d] %(message)s"
_REPEAT_SECONDS = 60.0  # a loop may meet the same error many times a second


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


_logger = logging.getLogger("raykeep")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter(_FORMAT))
_handler.addFilter(_hide_secrets)  # for the lines of every module
_logger.addFilter(_hide_secrets)  # and for the errors that go to an application's own handlers
_logged_at: dict[object, float] = {}


def level_from_environment() -> str | None:
    """Return the level that `RAYKEEP_LOG_LEVEL` names, or None if it is not set."""
    given = os.environ.get(VARIABLE, "")
    level = given.strip().lower()
    if level and level not in _LEVELS:
        raise RaykeepError(f"{VARIABLE} must be one of {', '.join(_LEVELS)}, not {given!r}")
    return level or None


def configure(level: str | None) -> None:
    """Log to standard error at `level`, here and in child processes.

    With None, the logger is left to the application's own set-up of `logging`.
    """
    if level is not None:
        os.environ[VARIABLE] = level
        _logger.setLevel(level.upper())
        _logger.addHandler(_handler)
        _logger.propagate = False


class ignoring(suppress):
    """`contextlib.suppress`, with a debug line for the error that it swallows."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is None or not super().__exit__(kind, error, traceback):
            return False
        _log_ignored(error, sys._getframe(1))
        return True


def ignored(error: BaseException) -> None:
    """Write the debug line for an `except` clause that goes on without `error`."""
    _log_ignored(error, sys._getframe(1))


def _log_ignored(error: BaseException, frame: FrameType) -> None:
    """Write one line, since a traceback in a worker's log is taken as evidence of its death."""
    if _logger.isEnabledFor(logging.DEBUG):
        module, function = frame.f_globals["__name__"], frame.f_code.co_name
        if _is_news((module, frame.f_lineno, type(error))):
            _logger.debug("%s.%s ignored %s: %s", module, function, type(error).__name__, error)


@contextmanager
def reporting(task: str) -> Iterator[None]:
    """Log an error of a background task as a warning, and let its thread go on."""
    try:
        yield
    except Exception as error:
        if _is_news((task, type(error))):
            is_a_bug = not isinstance(error, OSError | RaykeepError)
            text = "%s failed, and raykeep will retry: %s: %s"  # no death, to `diagnose`
            _logger.warning(text, task, type(error).__name__, error, exc_info=is_a_bug)


def _is_news(key: object) -> bool:
    now = time.monotonic()
    if now - _logged_at.get(key, -math.inf) < _REPEAT_SECONDS:
        return False
    _logged_at[key] = now
    return True


with ignoring(RaykeepError):  # `raykeep.start` and the commands refuse a wrong level
    configure(level_from_environment())
