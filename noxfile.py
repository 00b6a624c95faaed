"""Runs the sets of `tests/sets.py`, each as a nox session. `scripts/test` is the usual way in.

Installs and downloads need the network. The tests run in a network namespace that has only
loopback, so that no port of Ray's or vLLM's can be reached from outside.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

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
        self._session, self._set = session, SETS[session.name]
        self._fence = [] if session.name == "quick" else _fence()  # those start no Ray
        self._problems: list[str] = []
        self._found_tests = False

    def run_set(self) -> None:
        session, began = self._session, time.monotonic()
        for name in self._set.needs:
            self._install(name)
        for run in self._set.runs:
            if self._install(run.environment):
                self._run(run)
        print(f"The {session.name} tests took {time.monotonic() - began:.0f} s.", flush=True)
        if self._problems or not self._found_tests:
            session.error("; ".join(self._problems) or "no test was selected")

    def _run(self, run: Run) -> None:
        beside = [each for each in run.beside if self._install(each.environment)]
        if self._session.posargs or not run.in_lanes:
            for each in (run, *beside):
                self._pytest(each, *self._session.posargs)
        elif run.marks == QUICK:
            self._pytest(run, "-n", "2")
        else:
            # Each lane has a network of its own, and one cluster that its tests share.
            lanes = f"--tx={LANES}*popen//python={' '.join(self._python(run))}"
            by_file = "--dist=loadfile", "--no-loadscope-reorder"
            with self._meanwhile(beside):
                self._pytest(run.only("not alone"), lanes, *by_file)
            self._pytest(run.only("alone"), *_files_that_mention("mark.alone"), is_optional=True)

    @contextmanager
    def _meanwhile(self, runs: list[Run]) -> Iterator[None]:
        """Do those runs in turn during the block, and show their output afterwards."""
        with tempfile.TemporaryFile("w+") as output, ThreadPoolExecutor(1) as pool:
            running = [pool.submit(self._pytest, each, output=output) for each in runs]
            yield
            for each in running:
                each.result()
            output.seek(0)
            print(output.read(), end="", flush=True)

    def _python(self, run: Run) -> list[str]:
        return [*self._fence, str(folder(run.environment) / "bin/python")]

    def _pytest(
        self, run: Run, *arguments: str, output: IO[str] | None = None, is_optional: bool = False
    ) -> None:
        try:
            self._session.run(
                *(*self._python(run), "-m", "pytest", "-m", run.marks, *arguments),
                env={"PYTHONDONTWRITEBYTECODE": None},  # or each process would compile anew
                stdout=output,
                success_codes=[0, NO_TESTS] if is_optional else [0],
                interrupt_timeout=60,  # for pytest to stop its clusters
            )
        except CommandFailed as error:
            if error.return_code == NO_TESTS and self._session.posargs:  # another run may have it
                return
            self._problems.append(f"pytest -m '{run.marks}' failed")
        self._found_tests |= not is_optional

    def _install(self, name: str | None) -> bool:
        try:
            if name:
                install(self._session, name)
        except CommandFailed as error:
            self._problems.append(f"cannot install {name}: {error}")
            self._session.warn(self._problems[-1])
            return False
        return True


def _files_that_mention(text: str) -> list[str]:
    """Return the tests' files that have this text, which spares collecting the others."""
    return sorted(str(path) for path in Path("tests").rglob("*.py") if text in path.read_text())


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
