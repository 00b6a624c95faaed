"""Prints a line for the user on standard error, above the progress bar if there is one."""

import sys

from tqdm import tqdm

from raykeep.redaction.hiding import redact
from raykeep.util.log import ignoring


def say(text: str) -> None:
    with ignoring(OSError):  # a closed terminal or pipe is no reason to stop
        tqdm.write(redact(text), file=sys.stderr)
        sys.stderr.flush()
