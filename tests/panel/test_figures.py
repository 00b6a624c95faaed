import json
import shutil

import pytest

from raykeep.panel.figures import Figures, ViewOptions
from raykeep.store import documents
from raykeep.store.memory_history import OLDER, RECENT, thinned
from raykeep.store.supervision import Supervision
from raykeep.util import lock
from tests.support.made_run import START, MadeRun


def without_the_moment(view):
    return {key: value for key, value in view.items() if key not in ("now", "seen")}


def test_following_a_run_gives_what_opening_it_later_does(run_dir):
    run = MadeRun(run_dir)
    following = Figures(run.folder)
    for count in (0, 1, 398, 2, 5000, 7):
        run.add_steps(count)
        view = following.view(ViewOptions())
    assert without_the_moment(view) == without_the_moment(Figures(run.folder).view(ViewOptions()))
    [(name, (steps, means))] = view["curves"]
    assert (name, view["steps_a_point"], steps[0], steps[-1]) == ("reward", 16, 16, 5408)
    assert means[0] == pytest.approx(7.5e-5)
    covered = [step for first, last, *_ in view["bars"] for step in range(first, last + 1)]
    assert covered == list(range(1, 5409))
    assert len(view["bars"]) <= 600


def test_time_that_two_recoveries_share_is_lost_once(run_dir):
    run = MadeRun(run_dir)
    run.add_steps(20)
    run.add_incident(10)
    run.add_incident(15)
    run.add_incident(50, actor="watchdog")
    summary = Figures(run.folder).summary()
    assert (summary["seconds_lost"], summary["useful_share"]) == (15, 0.85)
    assert (summary["causes"], summary["step_seconds"]) == ({"killed": 3}, 5)


def test_a_viewer_gets_each_incident_once_and_again_if_it_changes(run_dir):
    run = MadeRun(run_dir)
    run.add_incident(1)
    run.add_incident(2, outcome="recovering")
    figures = Figures(run.folder)
    seen = figures.view(ViewOptions())["seen"]
    assert figures.view(ViewOptions(seen=seen))["incidents"] == []
    run.deaths -= 1
    run.add_incident(2)
    [changed] = figures.view(ViewOptions(seen=seen))["incidents"]
    assert (changed["time"], changed["outcome"]) == (START + 2, "recovered")
    assert len(Figures(run.folder).view(ViewOptions(seen=seen))["incidents"]) == 2  # a new server


def test_damage_costs_only_what_is_damaged(run_dir):
    run = MadeRun(run_dir)
    run.add_steps(2)
    for path in (run.folder.metrics, run.folder.step_times):
        path.write_bytes(path.read_bytes() + b'{"step": 2, "rew\0\0\n[1]\n')
    run.add_steps(2, reward=None, huge=1e308, text="words", nested={"a": 1})
    run.add_incident(1)
    run.add_memory_and_saves()
    for name in ("incidents/1-x-0.json", "memory/1-0.json", "actors/role0/saves.json"):
        (run_dir / name).write_text("")
    view = Figures(run.folder).view(ViewOptions(metric="huge"))
    assert (view["step"], len(view["bars"]), len(view["incidents"])) == (4, 4, 1)
    assert view["curves"] == [["huge", [[3, 4], [1e308, 1e308]]]]
    assert "1-x-0.json is damaged" in view["problems"][0]
    json.dumps(view, allow_nan=False)


@pytest.mark.parametrize(("before", "after"), [(50, 3), (50, 50), (50, 90), (0, 3)])
def test_another_run_in_the_same_folder_is_not_mixed_with_the_last(run_dir, before, after):
    (run := MadeRun(run_dir, config={"seed": 1}, run_id="a")).add_steps(before, reward=1)
    run.add_incident(1)
    seen = (figures := Figures(run.folder)).view(ViewOptions())["seen"]
    shutil.rmtree(run_dir)
    # A copy of the run that has gone another way has its id.
    MadeRun(run_dir, config={"seed": 2}, run_id="a" if before else "b").add_steps(after, reward=2)
    view, anew = figures.view(ViewOptions(seen=seen)), Figures(run.folder).view(ViewOptions())
    assert without_the_moment(view) == without_the_moment(anew)
    assert (view["curves"][0][1][1], view["all_incidents"]) == ([2] * after, True)


@pytest.mark.parametrize(("pid", "phase"), [(2, "starting"), (1, "ending")])
def test_an_earlier_launchs_silence_is_not_held_against_a_supervised_run(run_dir, pid, phase):
    (run := MadeRun(run_dir, state="stopped")).add_steps(5)
    run.add_memory_and_saves()
    run.folder.supervisor.mkdir()
    record = Supervision(9, ["driver"], False, "running", command_pid=pid)
    documents.write(run.folder.supervision, record)
    held = lock.acquire(run.folder.supervisor_lock, timeout=1)
    summary = Figures(run.folder).summary()
    held.release()
    found = [summary[key] for key in ("state", "phase", "alive_at", "longest_step")]
    assert found == ["running", phase, None, None]


def test_a_nan_is_not_lost_in_a_mean(run_dir):
    figures = Figures((run := MadeRun(run_dir)).folder)
    for count, reward in [(101, 1), (2, None), (897, 1), (8, None)]:
        run.add_steps(count, reward=reward)
        view = figures.view(ViewOptions())
    assert view["nulls"] == [["reward", [[102, 2], [1001, 4], [1005, 4]]]]
    assert view["curves"][0][1][1] == [1] * 250 + [None] * 2


def test_a_long_memory_history_keeps_its_size_and_its_peaks():
    rows = []
    for second in range(20_000):
        size = 900 if second == 777 else 100
        rows = thinned([*rows, (START + second, size, {"policy": size})])
    assert len(rows) <= RECENT + OLDER
    assert [when - START for when, *_ in rows[-RECENT:]] == list(range(20_000 - RECENT, 20_000))
    [(when, _, actors)] = [row for row in rows if row[1] == 900]
    assert (0 <= START + 777 - when <= 128, actors) == (True, {"policy": 900})
