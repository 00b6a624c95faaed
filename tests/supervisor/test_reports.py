"""The deaths that users report, with the real torchrun and Lightning."""

import os
import signal
import socket
import sys

import pytest

from tests.support.faults import wait_for
from tests.support.runs import Job, explained, incidents, status
from tests.support.terminal import Terminal, python

pytestmark = pytest.mark.slow


def torchrun(out):
    out.mkdir()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"
    return *launcher, "tests/support/plain_trainer.py", out


def paused(out):
    paths = [out / f"paused-{rank}" for rank in range(2)]
    wait_for(lambda: all(path.exists() and path.read_text() for path in paths), "step 15")
    return [int(path.read_text()) for path in paths]


def guarded(run_dir, *flags):
    return "-m", "raykeep", "guard", "--dir", run_dir, *flags, "--", sys.executable


@pytest.mark.drills
def test_torchrun_under_nohup_dies_of_a_hangup(tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    with Terminal() as terminal:
        terminal.run(f"nohup {python(*torchrun(out))} > {log} 2>&1 &")
        paused(out)
        terminal.hang_up()
        wait_for(lambda: "got signal: 1" in log.read_text(), "its death")
    assert not (out / "result.pt").exists()
    assert explained(log)["cause"] == "hangup"


def test_under_guard_it_outlives_a_hangup_and_a_killed_rank(tmp_path):
    calm, run_dir = tmp_path / "calm", tmp_path / "calm-guard"
    with Terminal() as terminal:
        terminal.run(f"nohup {python(*guarded(run_dir), *torchrun(calm))} > {tmp_path}/log 2>&1 &")
        paused(calm)
        terminal.hang_up()
        wait_for(lambda: status(run_dir)["signals"], "the hang-up")
        (calm / "gate").touch()
        wait_for(lambda: status(run_dir)["state"] != "running", "the end")
    now = status(run_dir)
    assert (now["state"], now["signals"][0]["name"]) == ("finished", "SIGHUP")

    out, run_dir = tmp_path / "out", tmp_path / "guard"
    flags = "--restarts=1", f"--checkpoints={out}/checkpoint-*", "--resume-with=--resume {}"
    with Job(tmp_path, *guarded(run_dir, *flags), *torchrun(out)) as job:
        _, second = paused(out)
        os.truncate(out / "checkpoint-15/state.pt", 500)  # as if it were still being written
        os.kill(second, signal.SIGKILL)
        job.until(lambda: incidents(run_dir, "actor"), "the incident")
        (out / "gate").touch()
        job.finish()
    assert incidents(run_dir, "actor", "pid", "cause", "step") == [("rank 1", second, "killed", 15)]
    assert (explained(run_dir)["rank"], "rank 0 died" in job.stderr) == (1, False)
    assert f"--resume {out}/checkpoint-10" in job.stderr
    assert [job.stdout.count(f"step {n}\n") for n in (10, 11)] == [1, 2]
    assert (out / "result.pt").read_bytes() == (calm / "result.pt").read_bytes()


LIGHTNING = """
import os, sys, time
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, n):
        if n == 2 and self.trainer.max_epochs > 1:
            print("training in", os.getpid())
        time.sleep(0.02)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
quiet["enable_model_summary"] = False
for epochs in (1, 10_000):
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), num_workers=2)
    lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet).fit(Model(), loader)
"""


def test_a_sigterm_straight_to_lightning_is_reported_with_its_sender(tmp_path, run_dir):
    with Job(tmp_path, *guarded(run_dir, "--restarts=1"), "-c", LIGHTNING) as job:
        job.until(lambda: job.stdout.count("\n") > 1, "the second fit")
        os.kill(int(job.stdout.split()[2]), signal.SIGTERM)
        job.finish()  # so that, by itself, it looks like a job that has finished
    said = next(line for line in job.stderr.splitlines() if "Received SIGTERM" in line)
    assert str(os.getpid()) not in said
    found = explained(run_dir)
    assert (found["state"], found["cause"]) == ("stopped", "terminated")
    assert f"got SIGTERM from process {os.getpid()} (user " in found["evidence"][0]
    assert found["evidence"][0] in job.stderr
