"""Hides Ray's long messages about a death, for which raykeep prints one short notice."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from raykeep._ray import private

_RAYS_DEATH_MESSAGES = re.compile(
    r"A worker died or was killed while executing a task"
    r"|There are infinite retries remaining"
    r"|Workers \(tasks / actors\) killed due to memory pressure"
    r"|Refer to the documentation on how to address the out of memory issue"
    r"|has been marked dead because the detector"
    r"|Raylet is terminated"
)
# Torch's remark on what distributed/rendezvous.py does on purpose.
_NO_REVERSE_DNS = "[c10d] The hostname of the client socket cannot be retrieved"


@contextmanager
def without_rays_death_messages() -> Iterator[None]:
    """Filter the driver's output, as Ray has no setting for this. Ray's own logs keep them."""
    with ExitStack() as stack:
        # Ahead of the deduplicators, which hold lines back and would print them after the run.
        for each in private.DEDUPLICATORS:
            stack.enter_context(each.wrapped(_filter))
        yield


def _filter(deduplicate: Callable[[dict[str, Any]], Any], batch: dict[str, Any]) -> Any:
    if batch.get("pid") == "raylet":
        lines = [s for s in batch["lines"] if s.strip() and not _RAYS_DEATH_MESSAGES.search(s)]
    else:
        lines = [s for s in batch["lines"] if _NO_REVERSE_DNS not in s]
    return deduplicate(batch | {"lines": lines})
