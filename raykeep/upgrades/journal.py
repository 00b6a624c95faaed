"""Lists the versions of a journal's segments.

A record leaves out each field that has its default, so one that a version adds needs no upgrade.
"""

from collections.abc import Iterable
from typing import Any

from raykeep.util.formats import Format

FORMAT: Format[bytes] = Format(
    "2 adds effects, fingerprints, `given` and `code`, and says if a run has several nodes",
    "3 adds payloads",
    "4 has secrets by their names",
    "5 adds digests and `copy`",
    "6 adds `built`, the variables of modules, and what read-only calls have changed",
    "7 has another hash of the code: see `code_hashes`",
)


def head(magic: bytes, word: int, *, several_nodes: bool) -> tuple[bytes, int]:
    """Upgrade a segment's first bytes.

    Version 1 lacks the complement of its number. Nor does it say whether its writer had several
    nodes, so it is taken to have had them if its reader has.
    """
    if (magic, word) != (b"RKJL", 1):
        return magic, word
    return b"RKJS" if several_nodes else magic, 0xFFFE_0001


def add_later_fields(records: Iterable[Any]) -> None:
    """Give records that were pickled whole, in another or in a checkpoint, the newer fields."""
    for record in records:
        record.__init__(**vars(record))
