"""TRL's real GRPOTrainer, launched once on each of two nodes, beside its plain run on one."""

import copy
import json
import os
import signal
import sys

import pytest

from tests.support.runs import Job, cli
from tests.support.trainer_job import SCRIPT, TrainerJob, free_port, torchrun

pytestmark = [pytest.mark.transformers, pytest.mark.timeout(900)]
WORDS = str(SCRIPT), "ddp", json.dumps({"num_iterations": 2, "beta": 0.1})


def on_node(job, number, port, run_dir):
    node = copy.copy(job)
    flags = (
        "--nnodes=2",
        f"--node-rank={number}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    node.command = [sys.executable, "-m", "torch.distributed.run", *flags, *WORDS]
    node.run_dir = run_dir
    return node


def launched(node, logs, kill=(), hold=()):
    logs.mkdir(exist_ok=True)
    return Job(logs, *node._launch(kill, hold), python="env", cwd=node.folder)


def shown(node):
    return json.loads(cli("status", "--json", node.run_dir).stdout)


@pytest.mark.parametrize("folders", [("run", "run"), ("run", "other")], ids=["shared", "apart"])
def test_two_nodes_go_through_a_kill_on_each_and_a_stop(tmp_path, folders):
    job, port = TrainerJob(tmp_path, torchrun(*WORDS)), free_port()
    job.plain()
    first, second = (on_node(job, n, port, tmp_path / name) for n, name in enumerate(folders))
    logs = tmp_path / "logs-0", tmp_path / "logs-1"
    faults = {"kill": ["update:3"], "hold": ["update:6", "update:9"]}
    with launched(first, logs[0]) as zero, launched(second, logs[1], **faults) as one:
        job.held("update:6")
        (rank,) = (each for each in shown(first)["supervisor"]["processes"] if each["rank"] == 0)
        os.kill(rank["pid"], signal.SIGKILL)
        (job.marks / "held-update:6").unlink()
        last = job.held("update:9")
        with Job(tmp_path, "-m", "raykeep", "stop", first.run_dir) as stop:
            stop.until((first.run_dir / ".stop").exists, "its request")
            last.unlink()
            stop.finish()
        zero.finish(75), one.finish(75)
    assert [(shown(e)["state"], shown(e)["step"]) for e in (first, second)] == [("stopped", 7)] * 2
    with launched(first, logs[0]) as zero, launched(second, logs[1]) as one:
        zero.finish(), one.finish()
    job.assert_the_same_weights()
    assert job.updates == 12
    causes = [[each["cause"] for each in shown(node)["incidents"]] for node in (first, second)]
    apart = [["unknown", "killed"], ["killed", "unknown"]]
    assert causes == ([["killed", "killed"]] * 2 if folders[0] == folders[1] else apart)
