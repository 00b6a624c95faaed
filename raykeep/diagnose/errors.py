"""Names the cause behind an exception, and says whether it ruins its process."""

import errno
import re
from collections.abc import Iterator

from raykeep.diagnose.causes import DEEP
from raykeep.diagnose.signatures import CUDA_FAULT, DEVICE_ASSERT, Weight, signs

_ERRNOS = {
    "disk_full": (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    "process_limit": (errno.EMFILE, errno.ENFILE),
    "host_oom": (errno.ENOMEM,),
}
_DEAD_ENGINE = {"EngineDeadError", "AsyncEngineDeadError", "MQEngineDeadError"}


def chain(error: BaseException | None, *, remote: bool = False) -> Iterator[BaseException]:
    """Yield the error, and then those that led to it.

    `remote` adds what a task raised: Ray's wrapper has no errno, and a traceback for a message.
    """
    seen: list[BaseException] = []
    pending = [error]
    while pending:
        if (link := pending.pop()) is None or link in seen:
            continue
        seen.append(link)
        yield link
        pending.append(link.__cause__ or (None if link.__suppress_context__ else link.__context__))
        cause = getattr(link, "cause", None) if remote else None
        if isinstance(cause, Exception) and "RayTaskError" in _class_names(link):
            pending.append(cause)


def _class_names(error: BaseException) -> set[str]:
    return {cls.__name__ for cls in type(error).__mro__}


def cause_of_exception(error: BaseException) -> str:
    """Return the first known cause in the chain of an error that ends a process."""
    for link in chain(error, remote=True):
        if isinstance(link, SystemExit):
            return "exit"
        kind = f"{type(link).__module__}.{type(link).__name__}"
        for sign in signs(f"{kind}: {str(link)[:2000]}"):
            if sign.weight is Weight.FIRM:
                return sign.cause
            if sign.weight is not Weight.WAIT and (sign.cause in DEEP or sign.cause == "hang"):
                return sign.cause
        for cause, numbers in _ERRNOS.items():
            if isinstance(link, OSError) and link.errno in numbers:
                return cause
    return "exception"


def poisons_the_process(error: BaseException) -> bool:
    """Say whether the process is of no more use, as after a CUDA fault or a dead vLLM engine."""
    for link in chain(error):
        names = _class_names(link)
        if "RayTaskError" in names:
            return False  # it happened in another process
        if names & _DEAD_ENGINE:
            return True
        text = str(link)[:2000].lower()
        if "RuntimeError" in names and re.search(f"{CUDA_FAULT}|{DEVICE_ASSERT}", text):
            return True
    return False
