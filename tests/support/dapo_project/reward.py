"""The project's reward. Few answers earn it, so that some groups are filtered out."""

import contextlib
import os
import threading

from tests.support.faults import Faults

faults = Faults(os.environ["FAULTS"])


def ask_the_judge():
    with contextlib.suppress(FileNotFoundError):
        (faults.folder / "stuck").unlink()
        threading.Event().wait()


def score(data_source, solution_str, ground_truth, **_):
    faults.trip("reward")
    ask_the_judge()
    return float(solution_str.split()[:2].count("5"))
