"""Has a call of the user's method followed, so that the probe knows how it gets on."""

from contextlib import AbstractContextManager

from raykeep.calls.messages import Arguments
from raykeep.probe import calls

_LARGEST_POLL = 4096  # bytes of arguments


def followed(
    call_id: str, method: str, arguments: Arguments | None
) -> AbstractContextManager[None]:
    """Return the context in which to run the call, on its own task or thread."""
    key = None
    if arguments is not None and not arguments.inputs and not arguments.packed.outside:
        key = bytes(arguments.packed.data) if arguments.packed.size() <= _LARGEST_POLL else None
    return calls.in_this_process.running(call_id, method, key)
