"""Keeps the garbage collector from running for a while."""

import gc


class GcPaused:
    """Pauses it for a block.

    A walk of the state makes many objects that it soon drops. Collections would age them, and so
    bring on a full one, which takes longer than the walk in a process that has imported torch.
    """

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_enabled:
            gc.enable()
