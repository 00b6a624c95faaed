import json

import pytest

from raykeep.history.postmortem import close_earlier_incidents, record_silent_end
from tests.support.made_run import START, MadeRun
from tests.support.runs import incidents


@pytest.mark.parametrize("closed_at", [START + 10.9, None], ids=["recovered", "recovering"])
def test_a_silent_death_comes_after_one_that_the_launch_recorded(run_dir, closed_at):
    run = MadeRun(run_dir, state="running")
    run.add_steps(2)
    run.add_memory_and_saves()  # its last report is at 10 s
    run.add_incident(10.5, incarnation=3, closed_at=closed_at)
    assert record_silent_end(run.folder, supervisor_is_gone=True).time == pytest.approx(
        closed_at or START + 10.5, abs=0.01
    )
    assert incidents(run_dir, "actor") == [run.names[0], "driver"]


@pytest.mark.parametrize(
    ("actor", "outcome"),
    [("driver", "recovered"), ("raylet", "recovered"), ("policy", "unfinished")],
)
def test_a_resume_recovers_from_a_launchs_death_of_version_1(run_dir, actor, outcome):
    run = MadeRun(run_dir, state="running")
    stored = {"version": 1, "actor": actor, "launch": 1, "incarnation": 0, "time": START, "step": 0}
    stored |= {
        "pid": 1,
        "doing": "",
        "cause": "killed",
        "summary": "",
        "evidence": [],
        "advice": "",
    }
    run.folder.incidents.mkdir(exist_ok=True)
    (run.folder.incidents / f"1-{actor}-0.json").write_text(json.dumps(stored))
    close_earlier_incidents(run.folder, 2, 0, None, "no step lost", 0)
    assert incidents(run_dir, "outcome") == [outcome]
