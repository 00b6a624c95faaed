"""Calls a function again after an error that may pass."""

import time
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_chain, wait_fixed

from raykeep.util.log import ignored

P = ParamSpec("P")
T = TypeVar("T")


def retried(
    function: Callable[P, T],
    pauses: Sequence[float],
    may_pass: Callable[[BaseException], bool],
    on_first_error: Callable[[Exception], object] = ignored,
) -> Callable[P, T]:
    """Return `function` with one more try after each of `pauses`. The last error is raised.

    The first try is made without tenacity, which would slow each write of a journal. It also puts
    any error into a reference cycle, which keeps the callers' buffers until the next collection.
    """

    @wraps(function)
    def with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if not may_pass(error):
                raise
            on_first_error(error)
        time.sleep(pauses[0])
        return Retrying(
            retry=retry_if_exception(may_pass),
            wait=wait_chain(*map(wait_fixed, [*pauses[1:], 0])),  # a chain may not be empty
            stop=stop_after_attempt(len(pauses)),
            reraise=True,
        )(function, *args, **kwargs)

    return with_retries
