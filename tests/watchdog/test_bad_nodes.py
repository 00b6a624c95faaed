"""Faults that repeat in one place. They are exceptions with the real ones' texts."""

import json
import sys
from dataclasses import replace

import pytest

from raykeep.store.incidents import Incident
from raykeep.watchdog.bad_nodes import bad_place
from raykeep.watchdog.capacity import all_fit
from tests.support.nodes import Nodes
from tests.support.runs import incidents, metrics, run_python, status
from tests.support.timeouts import VARIABLE

FAULT = Incident("a", 1, 0, 1e5, 0, 1, "", "gpu_fault", "", [], "", node="n1", gpus=["3"])


@pytest.mark.parametrize(
    ("earlier", "place"),
    [
        ({}, "GPU 3 of n1"),
        ({"gpus": ["4"]}, "the node n1"),
        ({"cause": "network"}, "the node n1"),
        ({"node": "n2"}, "None"),
        ({"cause": "exception"}, "None"),
        ({"time": 0.0}, "None"),
    ],
)
def test_two_recent_faults_mark_their_gpu_or_their_node(earlier, place):
    assert str(bad_place(FAULT, [replace(FAULT, **earlier), FAULT])) == place


def test_there_is_room_only_if_all_fit_at_once():
    nodes = [{"GPU": 2, "CPU": 1}, {"GPU": 1}]
    assert all_fit([{"GPU": 1}, {"GPU": 2}], nodes)
    assert not all_fit([{"GPU": 1, "CPU": 1}, {"GPU": 2}], nodes)


SCRIPT = """
import json, os, pathlib, sys
import ray, raykeep

folder, case = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
ERRORS = {
    "ecc": "CUDA error: uncorrectable ECC error encountered",
    "assert": "CUDA error: device-side assert triggered",
    "link": "ncclRemoteError\\nNET/IB: Got completion from peer 10.0.0.2<4> with status=12",
}

class Fragile(raykeep.KeptActor):
    def __init__(self):
        self.total = 0

    def add(self, step):
        self.total += step
        return self.total

    @raykeep.readonly
    def check(self, step):
        '''The first place in which this fails stays bad, for so many faults.'''
        gpus = ray.get_gpu_ids() if case.get("one_gpu") else []
        here, bad = f"{ray.util.get_node_ip_address()} {gpus}", folder / "bad"
        if step == 2 and os.environ.get("RANK", "1") == "1" and not bad.exists():
            bad.write_text(here)
        faults = len(list(folder.glob("fault-*")))
        is_bad = bad.exists() and bad.read_text() == here
        if is_bad and os.environ.get("RANK", "1") == "1" and faults < case.get("faults", 99):
            (folder / f"fault-{faults}").touch()
            if case["error"] == "link":
                import torch
                raise torch.distributed.DistBackendError(ERRORS["link"])
            raise RuntimeError(ERRORS[case["error"]])
        return is_bad

with raykeep.start(folder / "run") as run:
    prepared = Fragile.options(name="a", **case["options"])
    actor = prepared.group(2) if case.get("group") else prepared.remote()
    for step in run.steps(case.get("steps", 5)):
        total, is_bad = ray.get(actor.add.remote(step)), ray.get(actor.check.remote(step))
        if case.get("group"):
            total, is_bad = total[1], any(is_bad)
        run.log(total=total, is_bad=is_bad)
"""
TOTALS = [0, 1, 3, 6, 10]


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        nodes.add(slot=2, pair=2, only=1, gpus=3), nodes.add(slot=2, pair=2)
        yield nodes


def play(nodes, folder, *, guard=False, **case):
    words = ["-m", "raykeep", "guard", "--restarts=2", "--dir", folder / "guard", sys.executable]
    env = nodes.env | {VARIABLE: json.dumps({"still": 15})}
    job = run_python(folder, *words * guard, "-c", SCRIPT, folder, json.dumps(case), env=env)
    assert [row["total"] for row in metrics(folder / "run")][:5] == TOTALS
    said = [w["text"] for w in status(folder / "run")["warnings"] if w["kind"] == "bad_node"]
    assert all(f"warning: {text}" in job.stderr for text in said[-1:])
    return said, metrics(folder / "run")[-1]["is_bad"]


@pytest.mark.clusters
@pytest.mark.parametrize(
    ("case", "place"),
    [
        ({"options": {"resources": {"slot": 1}}}, "the node"),
        ({"options": {"num_gpus": 1}, "one_gpu": True}, "GPU"),
        ({"options": {"scheduling_strategy": "DEFAULT"}}, "the node"),
    ],
)
def test_a_lone_actor_restarts_elsewhere_within_its_launch(nodes, tmp_path, run_dir, case, place):
    said, is_bad = play(nodes, tmp_path, error="ecc", **case)
    found = incidents(run_dir, "cause", "launch", "outcome")
    assert (is_bad, found[-1]) == (False, ("gpu_fault", 1, "recovered"))
    # Ray may happen to choose another place by itself.
    assert len(found) <= 2
    assert len(said) <= 1
    for text in said:
        assert text.startswith(place)
        assert text.endswith("2 faults (gpu_fault), so a restarts elsewhere")


@pytest.mark.clusters
@pytest.mark.timeout(400)
def test_a_group_moves_by_a_restart_of_the_job(nodes, tmp_path, run_dir):
    case = {"error": "link", "group": True, "options": {"resources": {"pair": 1}}}
    said, is_bad = play(nodes, tmp_path, guard=True, **case)
    assert incidents(run_dir, "actor", "cause", "outcome") == [("a/1", "network", "recovered")] * 2
    assert (is_bad, status(run_dir)["launch"]) == (False, 2)
    assert "so the job starts again with a elsewhere" in said[0]
    assert said[1].startswith("keeping off the node")


@pytest.mark.clusters
@pytest.mark.timeout(400)
def test_without_a_supervisor_a_group_moves_at_its_next_launch(nodes, tmp_path, run_dir):
    case = {"error": "ecc", "faults": 2, "group": True, "options": {"resources": {"pair": 1}}}
    (text,), is_bad = play(nodes, tmp_path, **case)
    assert (is_bad, "The next launch keeps off it" in text) == (True, True)
    assert play(nodes, tmp_path, steps=6, **case)[1] is False

    # This one needs both nodes.
    case["options"] = {"resources": {"pair": 2}}
    said, is_bad = play(nodes, tmp_path, steps=7, **case)
    assert (is_bad, said[-1].endswith("again, as there is no room elsewhere")) == (True, True)


@pytest.mark.clusters
def test_with_no_room_it_restarts_in_place_and_says_so(nodes, tmp_path, run_dir):
    (text,), is_bad = play(
        nodes, tmp_path, error="ecc", faults=2, options={"resources": {"only": 1}}
    )
    assert (is_bad, text.endswith("there is no room elsewhere")) == (True, True)


@pytest.mark.clusters
def test_a_device_side_assert_marks_no_node(nodes, tmp_path, run_dir):
    said, _ = play(nodes, tmp_path, error="assert", faults=2, options={"num_gpus": 1})
    assert (said, incidents(run_dir, "cause")) == ([], ["exception"] * 2)
