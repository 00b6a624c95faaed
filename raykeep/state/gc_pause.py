"""Keeps the garbage collector from running during a walk of the state."""

import gc


class GcPaused:
    """Pauses it for a block.

    A walk makes many objects that it soon drops. Collections on the way would age them, and so
    bring on a full one, which takes longer than the walk in a process that has imported torch.
    """

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()
