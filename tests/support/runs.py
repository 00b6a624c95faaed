"""Looking at a run from outside, and driving one in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from raykeep.errors import RaykeepError
from raykeep.history.postmortem import status_with_cause
from raykeep.store.folder import RunFolder
from tests.support.faults import wait_for

ROOT = Path(__file__).parents[2]
SITE = ROOT / "tests/support/site"
# For a cluster of a test's own that needs no dashboard. It starts in two thirds of the time.
BARE_RAY = {"PYTHONPATH": f"{ROOT / 'tests/support/bare_ray'}:{SITE}"}


def status(run_dir):
    try:
        return status_with_cause(RunFolder(Path(run_dir)))
    except RaykeepError:
        return {"state": None, "step": 0, "actors": [], "incidents": [], "signals": []}


def actor_status(run_dir, name):
    return next((actor for actor in status(run_dir)["actors"] if actor["name"] == name), {})


def incidents(run_dir, *fields):
    found = [[incident[field] for field in fields] for incident in status(run_dir)["incidents"]]
    return [row[0] if len(fields) == 1 else tuple(row) for row in found]


def metrics(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def kill_actor(run_dir, name, sig=signal.SIGKILL):
    """Kills the named actor once it is ready, and returns when its death is on record."""
    wait_for(lambda: actor_status(run_dir, name).get("state") == "ready", f"{name} to be ready")
    before = incidents(run_dir, "actor").count(name)
    os.kill(actor_status(run_dir, name)["pid"], sig)
    wait_for(lambda: incidents(run_dir, "actor").count(name) > before, f"{name}'s incident")


class Job:
    """A Python process with its output in files, which ends with the `with` block."""

    def __init__(self, folder, *arguments, env=None, cwd=ROOT, python=sys.executable):
        self._out, self._err = Path(folder) / "stdout", Path(folder) / "stderr"
        command = [python, *map(str, arguments)]
        with self._out.open("w") as out, self._err.open("w") as err:
            environment = os.environ | (env or {})
            self.process = psutil.Popen(command, stdout=out, stderr=err, env=environment, cwd=cwd)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def until(self, condition, what):
        def met():
            assert self.process.poll() is None, f"it ended before {what}:\n{self.stderr}"
            return condition()

        return wait_for(met, what, timeout=400)

    def finish(self, code=0):
        assert self.process.wait() == code, self.stderr
        return self

    def everyone(self):
        return [self.process, *self.process.children(recursive=True)]

    def signal_everything(self, *signals):
        everyone = self.everyone()
        for sig in signals:
            for process in everyone:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(sig)
        return everyone

    def kill_everything(self):
        if self.process.poll() is None:
            everyone = self.signal_everything(signal.SIGSTOP, signal.SIGKILL)
            self.process.wait()
            wait_for(lambda: not survivors(everyone), "them to die")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill_everything()


def survivors(processes):
    left = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                left.append(process)
    return left


def explained(source):
    return json.loads(cli("explain", source, "--json").stdout)


def run_python(folder, *arguments, code=0, **options):
    with Job(folder, *arguments, **options) as job:
        return job.finish(code)


def cli(*arguments):
    command = [sys.executable, "-m", "raykeep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=200)
