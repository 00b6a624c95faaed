"""Keeps out of a checkpoint what a read-only call or a thread does to tensors during the save.

Such a call may swap other weights in and back, which no later look would show. So the state is
hashed before any of that can happen, and the save counts only if it wrote those bytes.
"""

from collections.abc import Callable, Mapping
from contextlib import closing

from raykeep.checkpoint.manifest import SEGMENT
from raykeep.checkpoint.reuse import segment_sums
from raykeep.checkpoint.staging import Buffer, Source
from raykeep.checkpoint.writer import Written
from raykeep.errors import RaykeepError


class ChangedDuringSave(RaykeepError):
    pass


class SaveGuard:
    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._sums: dict[str, tuple[str, ...]] | None = None

    def arm(self, is_saving: Callable[[], bool]) -> None:
        """Hash the state, once. It stops if the save ends meanwhile."""
        if self._sums is not None:
            return
        sums = {}
        with closing(Buffer(SEGMENT)) as buffer:
            for key, source in self._sources.items():
                if not is_saving():
                    return
                sums[key] = tuple(segment_sums(source, buffer))
        self._sums = sums

    def check(self, written: Written) -> None:
        sums = self._sums or {}
        for key, chunk in written.chunks.items():
            if sums.get(key, chunk.sums) != chunk.sums:
                name = "a tensor" if key.startswith("#") else key
                raise ChangedDuringSave(
                    f"a read-only call or a thread changed {name} while it was being saved. From "
                    "now on read-only calls wait for a save; a thread must leave kept tensors alone"
                )
