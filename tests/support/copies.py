"""Faults of the copies in a fast tier."""

import itertools
import os
from unittest.mock import patch

from raykeep.actor.saving import arena
from raykeep.fast_tier import client
from tests.support.in_process import Killed


def killed_in_a_copy(after):
    """Lets that many of a copy's writes through."""
    write, count = arena.Draft._write, itertools.count()

    def write_or_die(draft, data, at):
        if next(count) >= after:
            write(draft, data[: len(data) // 2], at)
            raise Killed
        write(draft, data, at)

    return patch.object(arena.Draft, "_write", write_or_die)


def damage(folder, choose=None):
    """Flips a bit in one of the newest copy's extents: by default in the weights."""
    for held in client.files(folder).values():
        with held:
            for copy in arena.stored_copies(held)[-1:]:
                if choose is None:
                    at = copy.manifest.arrays["weights"].chunks[0].start
                else:
                    start, size = choose([each for each in copy.extents() if each[1]])
                    at = start + choose(range(size))
                os.pwrite(held.fd, bytes([os.pread(held.fd, 1, at)[0] ^ 4]), at)
