"""Keeps the secrets that a run knows out of its uploads.

raykeep stores them by name. They can still be in a published version, in a tensor, or in what an
earlier release wrote.
"""

import os

from raykeep.errors import RaykeepError
from raykeep.util import secret_references


class HoldsSecret(RaykeepError):
    """A snapshot's file has a secret that cannot be taken out of it."""


class Screen:
    def __init__(self) -> None:
        self._secrets = secret_references.by_value()
        self._margin = max(map(len, self._secrets), default=0)  # for one that spans two pieces

    def of_a_log(self, fd: int, start: int, count: int) -> bytes:
        """Read a piece, with stars for each secret. Marks count its bytes, so the size stays."""
        before = min(self._margin, start)
        data = os.pread(fd, before + count + self._margin, start - before)
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data[before : before + count]

    def of_state(self, fd: int, start: int, count: int, what: str) -> bytes:
        """Read a piece, or raise if any part of a secret is in it."""
        data, margin = os.pread(fd, count, start), self._margin
        seams = [os.pread(fd, 2 * margin, max(at - margin, 0)) for at in (start, start + count)]
        for secret, names in self._secrets.items():
            if any(secret in each for each in (data, *seams)):
                raise HoldsSecret(f"{what} holds the secret in {names[0]}, and is not uploaded")
        return data
