"""What a drill changes inside its job."""

from types import SimpleNamespace

import numpy
import pytest

import raykeep
from raykeep.calls.methods import Kind
from raykeep.cli.alerts import observer_for
from raykeep.distributed.identity import ActorIdentity
from raykeep.drill.folder import Changes, FinalState, TrialFolder
from raykeep.drill.in_actor import Audit
from raykeep.drill.in_driver import run_hooks
from raykeep.driver.cluster.connection import Cluster
from raykeep.store import documents
from raykeep.store.folder import DRIVER

IDENTITY = ActorIdentity("peeking")


@pytest.fixture
def trial(tmp_path, monkeypatch):
    for name, value in TrialFolder(tmp_path).environment().items():
        monkeypatch.setenv(name, value)
    return TrialFolder(tmp_path)


def test_a_launch_leaves_the_scripts_own_folder_mirror_and_callbacks_alone(trial, monkeypatch):
    monkeypatch.setattr("raykeep.driver.start._launch", lambda plan: iter([plan]))
    given = {"mirror": trial.path / "mirror", "callbacks": [raykeep.Callback()]}
    with raykeep.start(trial.path / "real", keep=5, **given) as plan:
        assert (plan.folder, plan.mirror, plan.callbacks._here) == (trial.run, None, [])
        assert plan.keep == 5


def test_a_supervisor_sends_no_alert(trial):
    assert observer_for(trial.run, ["json://127.0.0.1"]) is None


def test_the_final_state_names_the_servers_too(trial):
    roster = SimpleNamespace(everyone=lambda: [ActorIdentity("kept"), ActorIdentity("server")])
    actors = SimpleNamespace(roster=roster, reports=lambda: {"kept": {"total": "0f"}})
    [hook] = run_hooks([], SimpleNamespace(actors=actors, cluster=Cluster()))
    hook.on_block_end({})
    found = documents.read(FinalState, trial.final_state).actors
    assert found == {"kept": {"total": "0f"}, "server": {}, DRIVER: {}}


class Peeking:
    def __init__(self):
        self.looks, self.weights = 0, numpy.zeros(2)


@pytest.mark.parametrize("has_faults", [False, True])
def test_only_the_undisturbed_run_looks_for_changes(trial, has_faults):
    if has_faults:
        trial.permission.touch()
    actor, audit = Peeking(), Audit(trial, IDENTITY)
    with audit.during_call(actor, "look", Kind.READONLY):
        actor.looks += 1
    found = [documents.read(Changes, path).in_readonly for path in trial.all_changes()]
    assert found == ([] if has_faults else [{"looks": "look"}])


def test_one_recovery_diverges_for_one_request(trial):
    actor, audit = Peeking(), Audit(trial, IDENTITY)
    assert not audit.after_load(actor)
    trial.divergence(IDENTITY.label).touch()
    assert [audit.after_load(actor), audit.after_load(actor)] == [True, False]
    assert actor.weights.tolist() == [1, 1]
