"""Names the cause behind an exception, and says whether it ruins its process."""

import errno
import re
import traceback
from collections.abc import Iterator

from raykeep.diagnose.causes import DEEP, MAY_PASS
from raykeep.diagnose.services import service_error_in
from raykeep.diagnose.signatures import CUDA_FAULT, DEVICE_ASSERT, Weight, signs

_ERRNOS = {
    "disk_full": (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    "process_limit": (errno.EMFILE, errno.ENFILE),
    "host_oom": (errno.ENOMEM,),
}
_OF_A_DEATH = {"RayActorError", "ActorLost"}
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
        for sign in signs(_summary(link)):
            if sign.weight is Weight.FIRM:
                return sign.cause
            if sign.weight is not Weight.WAIT and (sign.cause in DEEP or sign.cause == "hang"):
                return sign.cause
        for cause, numbers in _ERRNOS.items():
            if isinstance(link, OSError) and link.errno in numbers:
                return cause
    return "service" if _service_error(error) else "exception"


def _summary(error: BaseException) -> str:
    """Return the class and the message. A long one keeps its end, as it may be a traceback."""
    text = str(error)
    text = text if len(text) <= 4000 else f"{text[:2000]}\n{text[-2000:]}"
    return f"{type(error).__module__}.{type(error).__name__}: {text}"


def _service_error(error: BaseException) -> str | None:
    """Look in its whole traceback, and then at the classes from which the user's own may derive."""
    bases = (
        f"{cls.__module__}.{cls.__name__}: {link}".removeprefix("builtins.")
        for link in chain(error)
        for cls in type(link).__mro__[1:]
        if cls.__module__ != "builtins" or not isinstance(link, BrokenPipeError)
    )
    text = "".join(traceback.format_exception(error))
    return service_error_in(text) or service_error_in("\n".join(bases))


def line_that_tells(error: BaseException) -> str:
    """Return the line that shows the cause of an error that may pass, however it was wrapped."""
    cause = cause_of_exception(error)
    lines = (
        line.strip()
        for link in reversed(list(chain(error, remote=True)))
        for line in reversed("".join(traceback.format_exception_only(link)).splitlines())
        if "RayTaskError" not in line
    )
    telling = (line for line in lines if any(sign.cause == cause for sign in signs(line)))
    line = _service_error(error) if cause == "service" else next(telling, None)
    return (line or f"{type(error).__name__}: {error}")[:600]


def may_pass_here(error: BaseException, *, own_only: bool = False) -> str | None:
    """Return the cause of an error that another try may mend, which another actor's loss is not.

    `own_only` leaves out what a task or another actor has raised.
    """
    others = _OF_A_DEATH | {"RayTaskError"} if own_only else _OF_A_DEATH
    if any(others & _class_names(link) for link in chain(error)):
        return None
    return cause if (cause := cause_of_exception(error)) in MAY_PASS else None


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
