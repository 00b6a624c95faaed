"""A command whose reader has gone, as `head` does, ends without a word."""

import os
import subprocess
import sys

import pytest

from tests.support.made_run import MadeRun
from tests.support.runs import status

COMMANDS = "status RUN", "status RUN --json", "status RUN --follow", "explain RUN", "verify RUN"
COMMANDS += "doctor", "panel RUN", "panel RUN --html /dev/stdout", "--help", "status --help"


def into_a_closed_pipe(*words, unbuffered="", errors_too=False):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        return subprocess.run(
            [sys.executable, "-m", "raykeep", *words],
            stdout=pipe,
            stderr=pipe if errors_too else subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=100,
        )


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["at its exit", "in a print"])
@pytest.mark.parametrize("command", COMMANDS)
def test_it_ends_as_if_by_sigpipe(run_dir, command, unbuffered):
    MadeRun(run_dir).add_steps(3)
    done = into_a_closed_pipe(*command.replace("RUN", str(run_dir)).split(), unbuffered=unbuffered)
    assert done.stderr == b""
    assert done.returncode in ((0, 141) if "--help" in command else (141,))


def test_an_error_that_nobody_reads_keeps_its_status(run_dir):
    assert into_a_closed_pipe("status", run_dir, errors_too=True).returncode == 1


def test_a_job_outlives_the_reader_of_its_output(run_dir):
    done = into_a_closed_pipe("guard", "--dir", run_dir, "seq", "100000", errors_too=True)
    assert (done.returncode, status(run_dir)["state"]) == (0, "finished")
