"""Runs the sets of `tests/sets.py`, each as a nox session. `scripts/test` is the usual way in.

Installs and downloads need the network. The tests run in a network namespace that has only
loopback, so that no port of Ray's or vLLM's can be reached from outside.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import nox
from nox.command import CommandFailed

sys.path.insert(0, str(Path(__file__).parent))

from scripts.installers import folder, install
from tests.sets import QUICK, SETS, Run

nox.options.default_venv_backend = "none"
nox.options.sessions = ["standard"]

LANES = min(len(os.sched_getaffinity(0)) + 1, 6)  # one more than the cores, as tests also wait
NO_TESTS = 5  # pytest's exit code


@cache
def _fence() -> list[str]:
    """Return the command that runs another with no network."""
    fence = [".venv/bin/python", "scripts/loopback_only.py"]
    if subprocess.run([*fence, "true"]).returncode == 0:
        return fence
    if os.environ.get("CI"):
        sys.exit(1)
    print("Running without one. The tests start only raykeep's loopback-only cluster.")
    return ["env", "HF_HUB_OFFLINE=1"]


class Runner:
    """Runs one set. A step that fails does not keep the later ones from running."""

    def __init__(self, session: nox.Session) -> None:
        self._session = session
        self._problems: list[str] = []
        self._found_tests = False

    def run_set(self) -> None:
        session, began = self._session, time.monotonic()
        for name in SETS[session.name].needs:
            with self._going_on():
                install(session, name)
        for run in SETS[session.name].runs:
            with self._going_on():
                if run.environment:
                    install(session, run.environment)
                self._run(run)
        print(f"The {session.name} tests took {time.monotonic() - began:.0f} s.")
        if self._problems or not self._found_tests:
            session.error("; ".join(self._problems) or "no test was selected")

    def _run(self, run: Run) -> None:
        python = [str(folder(run.environment) / "bin/python")]
        if self._session.name != "quick":
            python = [*_fence(), *python]
        if self._session.posargs or not run.in_lanes:
            self._pytest(python, run.marks, *self._session.posargs)
        elif run.marks == QUICK:
            self._pytest(python, run.marks, "-n", "2")
        else:
            lanes = f"--tx={LANES}*popen//python={' '.join(python)}"  # each has its own network
            by_file = "--dist=loadfile", "--no-loadscope-reorder"
            self._pytest(python, f"({run.marks}) and not alone", lanes, *by_file)
            files = [
                each for each in Path("tests").rglob("*.py") if "mark.alone" in each.read_text()
            ]
            self._pytest(python, f"({run.marks}) and alone", *map(str, sorted(files)))

    def _pytest(self, python: list[str], marks: str, *arguments: str) -> None:
        try:
            self._session.run(
                *(*python, "-m", "pytest", "-m", marks, *arguments),
                env={"PYTHONDONTWRITEBYTECODE": None},  # or each process would compile anew
                interrupt_timeout=60,  # for pytest to stop its clusters
            )
        except CommandFailed as error:
            if error.return_code == NO_TESTS:
                return
            self._problems.append(f"pytest -m '{marks}' failed")
        self._found_tests = True

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except CommandFailed as error:
            self._session.warn(f"An install failed: {error}")
            self._problems.append(f"an install failed: {error}")


for _name, _set in SETS.items():

    def _session(session: nox.Session) -> None:
        Runner(session).run_set()

    _session.__doc__ = _set.about
    nox.session(name=_name)(_session)


@nox.session
def setup(session: nox.Session) -> None:
    """no tests: installs what is named, as in `nox -s setup -- verl-cpu seaweedfs`"""
    try:
        for name in session.posargs:
            install(session, name)
    except CommandFailed as error:
        session.error(error)


def _nox_arguments() -> list[str]:
    """Turn the flags of `scripts/test` into nox's."""
    parser = argparse.ArgumentParser(
        "scripts/test",
        description=f"Runs the standard tests: {SETS['standard'].about}.",
        epilog="Other arguments go to pytest, which then runs in one process.",
        allow_abbrev=False,
    )
    further = [name for name in SETS if name not in ("quick", "standard")]
    parser.set_defaults(first=["standard"], sets=[])
    first = {"dest": "first", "action": "store_const"}
    parser.add_argument("--quick", const=["quick"], help=f"run {SETS['quick'].about}", **first)
    for name in further:
        about = f"add {SETS[name].about}"
        parser.add_argument(f"--{name}", dest="sets", action="append_const", const=name, help=about)
    parser.add_argument("--full", action="store_true", help="add all of these")
    parser.add_argument("--only", const=[], help="leave out the standard tests", **first)
    flags, for_pytest = parser.parse_known_args()
    if not (sets := flags.first + (further if flags.full else flags.sets)):
        parser.error("--only needs a set")
    return ["--sessions", *sets, "--", *for_pytest]


if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "nox", *_nox_arguments()])
