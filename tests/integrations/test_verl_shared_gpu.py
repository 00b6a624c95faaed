"""Recoveries keep verl's order on a GPU that a rank shares with a server. The GPU is a ledger."""

import importlib.util

import pytest

from tests.support.faults import Faults
from tests.support.runs import incidents, run_python, status
from tests.support.verl_job import PLAIN, broken_rules, environment, overrides, pushes, write_task

pytestmark = [
    *(pytest.mark.trainer, pytest.mark.verl, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]


def test_a_rank_and_a_server_die_in_each_phase(tmp_path, run_dir, faults):
    words = [
        *overrides(write_task(tmp_path), steps=11, strategy="fsdp", v1=True),
        "trainer.test_freq=4",
    ]
    (plain := tmp_path / "plain").mkdir()
    expected = Faults(plain / "faults")
    run_python(plain, *PLAIN, *words, env=environment(expected, "verl_repeat"), cwd=plain)
    rank, server = "policy/1", "server_0"
    faults.aim("generate-0", run_dir, rank)
    faults.of(1).arm("train-2")
    faults.of(1).arm("push-3")
    faults.aim("validate-4", run_dir, rank)
    faults.aim("commit-5", run_dir, rank)
    faults.arm("generate-6")
    faults.arm("validate-8")
    faults.aim("commit-9", run_dir, server)
    faults.of(0).aim("train-10", run_dir, server)
    faults.arm("load-11")
    command = "-m", "raykeep", "verl", "--dir", run_dir, *words
    run_python(
        tmp_path, *command, env=environment(faults, "verl_repeat", "verl_ledger"), cwd=tmp_path
    )
    assert (broken_rules(faults), faults.armed()) == ([], [])
    assert incidents(run_dir, "actor", "outcome", "check", "steps_lost") == [
        *[(rank, "recovered", "identical", 0)] * 5,
        *[(server, "recovered", None, 0)] * 5,
    ]
    assert (status(run_dir)["launch"], set(pushes(faults))) == (1, set(pushes(expected)))
