"""What a user sees of the Trainer under `raykeep launch`: its metrics, `status` and the panel."""

import json
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from raykeep.cli.main import main
from raykeep.fast_tier import client as fast_tier
from raykeep.history.postmortem import heartbeat
from raykeep.launch.reports import Reports
from raykeep.launch.steps import durable
from raykeep.panel import gauges
from raykeep.panel.figures import Figures, ViewOptions
from raykeep.store import documents, launching, rounds
from raykeep.store.states import RunState
from raykeep.store.supervision import Supervision
from raykeep.util import memory
from tests.integrations.test_huggingface_steps import builder, deaths, here, one_write, plain  # noqa: F401
from tests.panel.conftest import browser  # noqa: F401
from tests.panel.test_readings import tile
from tests.support.browser import new_page
from tests.support.launched_here import Died, Steps
from tests.support.runs import metrics

# ruff: noqa: F811
pytestmark = pytest.mark.slow
OFTEN = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 4}


def timeless(values):
    return {k: v for k, v in values.items() if "time" not in k and "second" not in k}


def rows_of(trainer):
    rows = {}
    for each in trainer.state.log_history:
        step = max(each["step"], 1)
        named = (
            each if each["step"] else {f"initial/{k}": v for k, v in each.items() if k != "step"}
        )
        rows[step] = rows.get(step, {}) | timeless(named) | {"step": step - 1, "global_step": step}
    return [*rows.values()]


def stored(folder):
    return [*map(timeless, metrics(folder))]


def test_each_step_is_stored_once_whatever_was_lost(here, tmp_path, one_write):
    calm = plain(build := builder(tmp_path / "out", eval_on_start=True, **OFTEN))
    for steps in deaths(1), Steps(("save", 4)), deaths(9):
        with pytest.raises(Died):
            here.start(build, steps)
    here.lose_the_fast_tier()
    with here.folder.metrics.open("a") as file:
        file.write('{"step": 8, "lo')
    with pytest.raises(Died):
        here.start(build, deaths(7))
    assert stored(here.folder.path) == rows_of(calm)[:5]
    for _ in range(2):
        kept = here.start(build)
        assert stored(here.folder.path) == rows_of(calm)
    kept.evaluate(metric_key_prefix="after")
    assert stored(here.folder.path) == rows_of(kept) != rows_of(calm)


def test_the_level_checkpoints_has_each_step_once(here, tmp_path, capsys):
    build = builder(tmp_path / "out", auto_find_batch_size=True, **OFTEN)
    with pytest.raises(Died):
        here.start(build, deaths(7))
    assert "would go on from the end of step 4" in said(capsys, "status", supervised(here))
    assert "has the level Checkpoints" in said(capsys, "verify", here.folder.path, code=1)
    kept = here.start(build)
    assert stored(here.folder.path) == rows_of(kept)
    assert [row["global_step"] for row in rows_of(kept)] == [2, 3, 4, 6, 8, 9, 10, 12]


def test_swifts_own_files_lose_only_the_lost_steps(here, tmp_path):
    import transformers

    class OfSwift(transformers.Trainer):
        __module__ = "swift.trainers"

        def log(self, logs, *args):
            super().log(logs, *args)
            step = self.state.global_step
            rows = {"global_step/max_steps": f"{step}/12"}, {"step": [str(step)] * 2}
            for path, row in zip(paths, rows, strict=True):
                with path.open("a") as file:
                    print(json.dumps(row), file=file)

    paths = [tmp_path / name for name in ("logging.jsonl", "completions.jsonl")]
    plain(build := builder(tmp_path, cls=OfSwift, **OFTEN))
    calm = [path.read_text() for path in paths]
    here.through(build, Steps(("save", 4), ("save", 12)))
    assert [path.read_text() for path in paths] == [text * 2 for text in calm]


def test_a_row_takes_what_json_can_hold(here, monkeypatch):
    monkeypatch.setenv(launching.VARIABLE, here.launch.environment()[launching.VARIABLE])
    reports = Reports(here.folder.path, 0)
    reports.log(5, {"loss": float("nan"), "image": object(), "step": 9, "text": "long" * 9})
    reports.log(5, {"text": ""})
    assert metrics(here.folder.path) == [{"step": 4, "loss": None, "text": "", "global_step": 5}]


def supervised(here, state=RunState.RUNNING, folder=None):
    """Write what a supervisor would, and return the run folder."""
    folder, held = folder or here.folder, fast_tier.usage(here.folder)
    record = Supervision(1, ["python", "train.py"], True, state, here.launch.attempt, 1, 2)
    documents.write(folder.supervision, record)
    beat = heartbeat(memory.of_node(None), [])
    documents.write(folder.heartbeat, replace(beat, fast_tier=held and held.as_reading()))
    return folder.path


def said(capsys, *words, code=0):
    capsys.readouterr()
    assert main([*map(str, words)]) == code
    return "".join(capsys.readouterr())


def test_status_tells_what_a_restart_would_have(here, tmp_path, one_write, capsys):
    with pytest.raises(Died):
        here.start(builder(tmp_path / "out"), deaths(9))
    lines = said(capsys, "status", run := supervised(here)).splitlines()
    assert lines[0] == f"{run}: running, 8 of 12 steps finished, pid 2"
    assert lines[1].startswith("level Steps")
    assert lines[2:4] == [
        "after a death it would go on from the end of step 8",
        "the run folder has the state of step 1",
    ]
    assert lines[4].startswith("the fast tier holds")
    text = said(capsys, "status", supervised(here, RunState.DEAD))
    assert ("goes on from the end of step 1." in text, "fast tier" in text) == (True, False)
    assert [*durable.flush(here.launch)]
    assert "goes on from here" in said(capsys, "status", run)
    (now,) = json.loads(said(capsys, "status", run, "--json"))["trainings"]
    assert [now[key] for key in ("step", "steps", "saved", "durable")] == [8, 12, 8, 8]
    assert "with 8 steps finished" in said(capsys, "explain", run)


def test_other_commands_work_or_say_what_to_do(here, tmp_path, capsys):
    here.start(builder(tmp_path / "out", max_steps=2))
    run = supervised(here, RunState.FINISHED)
    for words in (
        ["export", run, tmp_path / "new"],
        ["fork", run, tmp_path / "new"],
        ["rollback", run],
    ):
        (line,) = said(capsys, *words, code=1).splitlines()
        assert f"{words[0]} needs the level Actors, and {run} has the level Steps" in line
    assert "1 checked, none damaged" in said(capsys, "verify", run)
    shard = max(run.glob("states/*/*/*.safetensors"), key=lambda path: path.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-8] + b"spoiled!")
    assert "1 damaged" in said(capsys, "verify", run, code=1)


def test_the_panel_follows_a_step_back(here, tmp_path, one_write):
    build, figures = builder(tmp_path / "out", **OFTEN), Figures(here.folder)
    for step, logged in (9, [2, 4, 6, 8]), (5, [2, 4]):
        here.lose_the_fast_tier()
        with pytest.raises(Died):
            here.start(build, deaths(step))
        supervised(here)
        view = figures.view(ViewOptions())
        assert dict(view["curves"])["loss"][0] == logged
    found = {name: value for name, value, _ in gauges.readings(view)}
    assert (found["step"], found["steps"], view["steps_lost"]) == (4, 12, 7)
    assert found["seconds_left"] == 8 * found["step_seconds"] > 0
    assert (view["phase"], view["recovering"]) == (None, False)
    here.launch = replace(here.launch, attempt=here.launch.attempt + 1)
    supervised(here)
    assert figures.summary()["recovering"]


def test_a_further_node_shows_the_first_ranks_metrics(here, tmp_path):
    here.start(builder(tmp_path / "out", max_steps=5))
    node = rounds.folder_of_node(here.folder, 1)
    launching.Files(node.supervisor).trainings.mkdir(parents=True)
    launching.write_training(node, *launching.read_trainings(here.folder))
    supervised(here, RunState.FINISHED, node)
    view = Figures(node).view(ViewOptions())
    assert (dict(view["curves"])["loss"][0], view["training"]["durable"]) == ([5], 5)


def test_the_page_has_each_training_and_claims_no_actor(here, tmp_path, browser, capsys):
    here.start(builder(tmp_path / "first", max_steps=5))
    here.launch = replace(here.launch, attempt=here.launch.attempt - 1)  # the same start
    with pytest.raises(Died):
        here.start(builder(tmp_path / "out", **OFTEN), deaths(9))
    said(capsys, "panel", run := supervised(here), "--html", path := tmp_path / "panel.html")
    page, errors = new_page(browser)
    page.goto(path.as_uri())
    expect(tile(page, "Step")).to_contain_text("8of 12 finished in training 2")
    expect(tile(page, "Saved")).to_contain_text("step 8level Steps; step")
    assert page.locator("#curve").get_attribute("aria-label").startswith("loss by step")
    page.get_by_label("Metric").select_option("training 1: loss")
    assert page.locator("#curve").get_attribute("aria-label").startswith("training 1: loss")
    text = page.locator("main").inner_text()
    assert [each for each in ("ctor", "napshot", "Nothing has been saved") if each in text] == []
    assert ("the fast tier holds" in text, errors) == (True, [])
    assert f"give {run}" in said(capsys, "status", run / "trainings/2", code=1)
