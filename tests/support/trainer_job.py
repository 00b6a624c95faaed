"""Runs a command of the Hugging Face Trainer's, plainly or under `raykeep launch` with faults."""

import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import safetensors.torch
import torch

from raykeep.store.folder import RunFolder
from raykeep.store.supervision import read_supervision
from tests.support.cpu_job import passes
from tests.support.faults import wait_for
from tests.support.runs import ROOT, Job, run_python, status
from tests.support.terminal import Terminal
from tests.support.tiny_model import write_tiny_model

SCRIPT = ROOT / "tests/support/trl_script.py"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def torchrun(*words):
    flags = "--nproc-per-node=2", f"--master-port={free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *flags, *words]


class TrainerJob:
    """The command writes to the folder in `$OUT`. `kill` and `hold` are as for `cpu_hooks`."""

    def __init__(self, folder, command, **variables):
        self.folder, self.command = folder, [*map(str, command)]
        self.run_dir, self.marks = folder / "run", folder / "marks"
        self.marks.mkdir()
        write_tiny_model(folder / "model", template=TEMPLATE)
        self._variables = variables | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HOME": str(folder / "hf"),
            "PYTHONWARNINGS": "ignore",
        }

    def plain(self):
        variables = self._variables | {"OUT": "calm"}
        run_python(self.folder, *self.command, python="env", cwd=self.folder, env=variables)

    def _launch(self, kill, hold):
        faults = {"ON_CPU_KILL": ",".join(kill), "ON_CPU_HOLD": ",".join(hold)}
        variables = self._variables | faults | {"OUT": "out", "ON_CPU_MARKS": str(self.marks)}
        launch = sys.executable, "-m", "raykeep", "launch", "--dir", str(self.run_dir), "--"
        return [*(f"{k}={v}" for k, v in variables.items()), *launch, *self.command]

    def launched(self, kill=(), hold=()):
        return Job(self.folder, *self._launch(kill, hold), python="env", cwd=self.folder)

    @property
    def log(self):
        return (self.run_dir / "output.log").read_text()

    @property
    def updates(self):
        return passes(self.marks, "update")

    def held(self, point):
        """Wait for a rank to reach a point that holds it, and return the file that lets it go."""

        def is_there():
            assert not self.run_dir.exists() or status(self.run_dir)["state"] in (
                None,
                "running",
            ), self.log
            return path.exists()

        path = self.marks / f"held-{point}"
        wait_for(is_there, point, timeout=400)
        return path

    def kill_the_launcher(self):
        """That is the command's own process, above its ranks."""
        os.kill(read_supervision(RunFolder(self.run_dir)).command_pid, signal.SIGKILL)

    def through_every_fault(self, last_fault="final-save:1"):
        """A job of ten steps that saves after every fourth. Four updates are made again.

        Its terminal closes, a rank is killed in training, in a copy and in the Trainer's save, then
        its launcher, and it is stopped. Started again, it is killed at `last_fault`.
        """
        kill, hold = ["update:2", "copy:3", "own-save:1"], ["update:1", "update:9", "update:11"]
        with Terminal() as terminal:
            terminal.run(f"cd {self.folder}; env {shlex.join(self._launch(kill, hold))}")
            first = self.held("update:1")
            terminal.hang_up()
            first.unlink()
            self.held("update:9")
            self.kill_the_launcher()
            last = self.held("update:11")
            with Job(self.folder, "-m", "raykeep", "stop", self.run_dir) as stop:
                stop.until((self.run_dir / ".stop").exists, "its request")
                last.unlink()
                stop.finish()
        now = status(self.run_dir)
        assert (now["state"], now["step"]) == ("stopped", 7), self.log
        with self.launched([last_fault]) as job:
            job.finish()

    def assert_the_same_weights(self, pattern="*.safetensors"):
        (calm,), (out,) = ([*(self.folder / name).glob(pattern)] for name in ("calm", "out"))
        now, then = map(safetensors.torch.load_file, (out, calm))
        torch.testing.assert_close(now, then, rtol=0, atol=0)
        first = safetensors.torch.load_file(self.folder / "model/model.safetensors")
        moved = (not torch.equal(first.get(key, 0 * each), each) for key, each in then.items())
        assert all(moved)
