import json

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.recipes.cure import rewards
from raykeep.recipes.cure.config import SandboxLimits
from raykeep.recipes.cure.loop import judge
from raykeep.recipes.cure.sandbox import Sandbox
from raykeep.recipes.cure.tasks import read_tasks
from tests.support.bwrap import needs_bwrap
from tests.support.faults import Faults
from tests.support.grpo import train_here, weights
from tests.support.runs import ROOT, Job, incidents, kill_actor, metrics, run_python, status
from tests.support.tiny_model import ONE_THREAD, TASK, write_tiny_coder

pytestmark = pytest.mark.timeout(600)


def table(*rows):
    return [[each == "1" for each in row] for row in rows]


@pytest.mark.parametrize(
    ("true", "generated", "expected"),
    [
        # Two correct programs and three wrong ones. Both correct ones pass the first three tests.
        (
            table("11", "11", "10", "01", "00"),
            table("111100", "111000", "011110", "001110", "001010"),
            [1, 2 / 3, 0, -2 / 3, -1, 0],
        ),
        (table("11", "11"), table("110", "100"), [1, -1, -1]),
        (table("10", "00"), table("11", "01"), None),
    ],
)
def test_the_rewards_of_tests_in_worked_cases(true, generated, expected):
    assert rewards.of_tests(true, generated) == (expected and pytest.approx(expected))


def tasks_of(tmp_path, *rows):
    (tmp_path / "tasks.json").write_text(json.dumps(rows, indent=1))
    return read_tasks(read_config("cure", [f"data.path={tmp_path}/tasks.json"]))[0]


@needs_bwrap
def test_completions_are_parsed_run_and_rewarded(tmp_path):
    programs = ["print(2 * int(input()))\n```\nThis doubles it.", "print(int(input()) ** 2)", "1 +"]
    tests = ["5\nOutput:\n10\n\nInput:\n6", "2\nOutput: 4", "3\nOutput:\n9", "I cannot."]
    found = judge(Sandbox(SandboxLimits()), tasks_of(tmp_path, TASK), programs, tests)
    assert found == ([[1, 0.5, 0]], [[1, 0.5, -0.5, 0]])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"test_output": ["4"]}, "test_input has 2 entries, and test_output 1"),
        ({"test_input": []}, "test_input is empty"),
        ({"test_time_limit": "soon"}, "test_time_limit must be"),
        ({"exe_method": "function"}, "exe_method must be stdin"),
    ],
)
def test_a_bad_task_is_named(tmp_path, change, words):
    with pytest.raises(RaykeepError, match=rf"tasks.json, line \d\d: {words}"):
        tasks_of(tmp_path, TASK, TASK | change)


def assert_both_kinds_have_advantages(run_dir):
    for kind in ("programs", "tests"):
        updates = [row for row in metrics(run_dir) if row[f"{kind}/groups"]]
        assert updates
        assert all(row[f"{kind}/advantage"] > 0 < row[f"{kind}/grad_norm"] for row in updates)


@pytest.mark.pretrained
@needs_bwrap
def test_a_real_model_gets_signal_from_a_bundled_task(cluster, tmp_path, run_dir):
    # One step has one task, and on the easiest ones every program is correct.
    bundled = (ROOT / "raykeep/recipes/cure/tasks.jsonl").read_text().splitlines()
    (tmp_path / "one.jsonl").write_text(next(each for each in bundled if "upper case" in each))
    command = "-m", "raykeep.run", "conf/cure.yaml", f"run_dir={run_dir}", "steps=1"
    run_python(tmp_path, *command, f"data.path={tmp_path}/one.jsonl", env={"RAY_ADDRESS": cluster})
    assert_both_kinds_have_advantages(run_dir)


@needs_bwrap
@pytest.mark.long
def test_kills_change_nothing_though_one_is_in_a_save(cluster, tmp_path, run_dir):
    (tmp_path / "tasks.json").write_text(json.dumps([TASK]))
    settings = f"model={write_tiny_coder(tmp_path / 'coder')}", f"data.path={tmp_path}/tasks.json"
    settings += "sampling.max_new_tokens=1", "steps=4", "training.learning_rate=1e-3", *ONE_THREAD
    command, env = ("-m", "tests.support.hooked", "cure", *settings), {"RAY_ADDRESS": cluster}
    train_here("cure", *settings, f"run_dir={(calm := tmp_path / 'calm')}")
    faults = Faults(f"{run_dir}-faults").of(0)
    faults.arm("after-shard-write")
    (hold := faults.folder / "hold-5").touch()  # a step has two updates
    with Job(tmp_path, *command, f"run_dir={run_dir}", env=env) as job:
        job.until(lambda: status(run_dir)["step"] >= 2, "step 2")
        for name in ("policy", "rollout"):
            kill_actor(run_dir, name)
        hold.unlink()
        job.finish()
    assert incidents(run_dir, "actor", "doing")[0] == ("policy", "while saving")
    assert len(status(run_dir)["incidents"]) == 3
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))
    assert_both_kinds_have_advantages(run_dir)
