"""The fast tier's options, and where users see it."""

import json
import os
from dataclasses import replace

import pytest

import raykeep
from raykeep.cli import launch, main, verl
from raykeep.cli.recipe import read_config
from raykeep.diagnose.exits import Evidence, diagnose
from raykeep.fast_tier import client
from raykeep.probe import readings
from raykeep.store import documents, nodes
from raykeep.store.fast_tier import FileUsage, Usage
from raykeep.supervisor.preflight import Needs
from raykeep.supervisor.tier_check import check_fast_tier
from raykeep.util import memory
from tests.support.made_run import MadeRun
from tests.support.runs import cli
from tests.support.tiers import GIB, MIB, NO_HEADROOM, LockedRun, fill


@pytest.fixture
def node_of_30_gib(monkeypatch):
    node = memory.NodeMemory(30 * GIB, 9 * GIB, "machine", None, 21 * GIB)
    monkeypatch.setattr(memory, "of_node", lambda _: node)


@pytest.mark.parametrize(
    ("local_dir", "words"),
    [
        ("/dev/shm", "/dev/shm is in memory"),
        ("/no/such", "/no/such does not exist"),
        (__file__, "is not a directory"),
        ("/proc", "/proc cannot be written"),
        ("s3://bucket", "is a URI"),
        ("", "must be the path of a directory"),
        (7, "must be the path of a directory"),
    ],
)
def test_a_local_dir_that_will_not_do_is_refused_before_anything_is_made(run_dir, local_dir, words):
    with (
        pytest.raises(raykeep.RaykeepError, match=words),
        raykeep.start(run_dir, local_dir=local_dir),
    ):
        pass
    assert not run_dir.exists()


def test_the_flag_of_run_is_the_recipes_key_which_a_resume_may_change(run_dir, tiny_model):
    given = f"run_dir={run_dir}", f"model={tiny_model}"
    refusal = cli("run", "grpo", "--local-dir", "/no: [such", *given, "--force")
    assert (refusal.returncode, "local_dir /no: [such does not exist" in refusal.stderr) == (
        1,
        True,
    )
    assert not run_dir.exists()
    before, after = (read_config("grpo", [f"checkpoint.local_dir={at}"]) for at in ("null", "/a"))
    assert before.fixed_settings() == after.fixed_settings()


def test_verls_flags_are_for_start_and_not_for_verl(tmp_path, run_dir, monkeypatch):
    def split(*words):
        return verl.verl(main._parsed(["verl", "--dir", str(run_dir), "a.b=1", *words]))

    monkeypatch.setattr(verl.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(launch, "hand_over", lambda plan, *_: plan)
    plan = split("--budget", "1GiB", f"--local-dir={tmp_path}", "c=2")
    assert plan.launch.options == {"budget": "1GiB", "local_dir": str(tmp_path)}
    assert plan.command[3:] == ["a.b=1", "c=2"]
    with pytest.raises(raykeep.RaykeepError, match="the budget 'much' is not a size"):
        split("--budget", "much")


@pytest.mark.usefixtures("node_of_30_gib")
def test_doctor_says_where_the_state_would_fit_beside_the_job(tmp_path):
    def check(job, tier):
        return check_fast_tier(tmp_path, Needs(memory=job, fast_tier=tier), str(tmp_path))

    assert "would lie in memory: it may take 1.0 GiB of memory" in check(10 * GIB, MIB).text
    assert f"would lie in {tmp_path}: " in check(11 * GIB, MIB).text
    assert (check(0, MIB).level, check(0, 1 << 60).level) == ("ok", "warning")
    assert "would not fit" in check(0, 1 << 60).text


@pytest.mark.usefixtures("node_of_30_gib")
def test_its_memory_counts_as_headroom_and_its_disk_does_not():
    usage = Usage({"a": FileUsage(4 * GIB, None), "b": FileUsage(GIB, "/tmp")}, None)
    node = client.memory_without(usage, None)
    assert (node.used, node.room) == (5 * GIB, 25 * GIB)


def test_a_kill_for_memory_says_what_the_tier_last_held():
    verdict = diagnose(Evidence(ray_exit_type="NODE_OUT_OF_MEMORY", fast_tier=2 * GIB))
    assert "the fast tier last held another 2.0 GiB" in verdict.evidence[-1]


def test_status_shows_what_the_probe_reads_and_only_while_the_run_lasts(run_dir, tmp_path):
    made = MadeRun(run_dir, state="running")
    made.add_steps(1)
    made.add_memory_and_saves()
    path = made.folder.watch(1).report("0")
    with LockedRun(run_dir) as run:
        fill(run.space(monitor=NO_HEADROOM, local_dir=tmp_path), 2 * MIB)
        node = readings.read_node(run_dir, os.getpid(), None)
        documents.write(path, replace(documents.read(nodes.NodeReport, path), readings=node))
        assert (
            f"the fast tier holds 2 MiB in {tmp_path}; memory had" in cli("status", run_dir).stdout
        )
        tier = json.loads(cli("status", run_dir, "--json").stdout)["nodes"][0]["fast_tier"]
        assert tier["actors"] == {"policy": {"size": 2 * MIB, "directory": str(tmp_path)}}
    assert "fast tier" not in cli("status", run_dir).stdout
