"""A recipe of the user's own: its config, `doctor`, the supervisor and a drill."""

import json
import os
import shutil
import signal
import sys

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from tests.support.grpo import train_here, weights
from tests.support.runs import ROOT, Job, cli, incidents, kill_actor, metrics, run_python, status
from tests.support.tiny_model import ONE_THREAD, write_tiny_model

EXAMPLE = ROOT / "examples/own_recipe"
PLAIN = """
from __future__ import annotations
import dataclasses, ray, raykeep
from raykeep.recipes import RecipeConfig

@dataclasses.dataclass(frozen=True)
class Limits:
    most: int = 3
    pairs: list[list[int]] | None = None

@dataclasses.dataclass(frozen=True)
class Config(RecipeConfig):
    limits: Limits = dataclasses.field(default_factory=Limits)
    names: list[str] = dataclasses.field(default_factory=list)

def doubled(n):
    return 2 * n

@ray.remote
def task(n):
    return doubled(n)

class Counter(raykeep.KeptActor):
    def __init__(self, config):
        self.limits, self.count = config.limits, 0

    def add(self):
        self.count += self.limits.most
        return self.count

def train(config: Config):
    with raykeep.start(config.run_dir, config={"most": config.limits.most}) as run:
        counter = Counter.remote(config)
        for _ in run.steps(config.steps):
            run.log(total=ray.get(task.remote(counter.add.remote())))

def untyped(config): ...
def two(config, more): ...
def mistyped(config: dict): ...

class Undecorated(RecipeConfig):
    turns: int = 1

def undecorated(config: Undecorated): ...
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    yield
    for name in ("mine", "code_of", "code_of.mine", "calculator"):
        sys.modules.pop(name, None)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code_of").mkdir()
    (tmp_path / "code_of/mine.py").write_text(PLAIN)
    (tmp_path / "code_of/json.py").write_text(PLAIN)
    (tmp_path / "code_of/broken.py").write_text("\nimport absent")
    (tmp_path / "job.yaml").write_text("run_dir: run\nsteps: 2\nmodel: none/none\n")
    return tmp_path


@pytest.mark.parametrize("name", ["code_of/mine.py:train", "code_of.mine:train"])
def test_it_gets_the_config_that_its_argument_names(home, name):
    given = f"recipe={name}", "limits.most=5", "limits.pairs=[[1,2]]", "allow_change=true"
    config = read_config("job.yaml", given)
    assert (type(config).__name__, config.limits.most, config.limits.pairs) == (
        "Config",
        5,
        [[1, 2]],
    )
    assert (config.defaults()["names"], config.fixed_settings()["limits"]["most"]) == ([], 5)
    assert {"limits.*", "names"} <= set(config.changeable())
    untyped = read_config("job.yaml", [f"recipe={name.replace('train', 'untyped')}"])
    assert type(untyped).__name__ == "RecipeConfig"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("code_of/absent.py:train", "there is no file code_of/absent.py"),
        ("code_of/mine.py", "your own as FILE.py:FUNCTION"),
        ("code_of/mine.py:absent", "has no function absent"),
        ("code_of/mine.py:two", "must take one argument"),
        ("code_of/mine.py:Config", "must be a plain function"),
        ("code_of/mine.py:mistyped", "must be a RecipeConfig"),
        ("code_of/mine.py:undecorated", r"Undecorated needs @dataclass"),
        ("code_of/json.py:train", "give this file another name"),
        ("code_of/broken.py:train", r"No module named 'absent' \(at .*broken.py, line 2"),
        ("code_of/mine.py:train limits.mots=1", "did you mean limits.most"),
        ("code_of/mine.py:train limits.most=many", "limits.most: Value 'many'"),
    ],
)
def test_a_mistake_is_named(home, given, words):
    with pytest.raises(RaykeepError, match=words):
        read_config("job.yaml", f"recipe={given}".split())


@pytest.mark.slow
def test_its_actors_and_tasks_find_its_file_and_it_resumes(cluster, home):
    env = {"RAY_ADDRESS": cluster, "HF_HUB_OFFLINE": "1"}
    command = "-m", "raykeep.run", "job.yaml", "recipe=code_of/mine.py:train"
    for steps in (2, 3):
        run_python(home, *command, f"steps={steps}", cwd=home, env=env)
    assert [row["total"] for row in metrics(home / "run")] == [6, 12, 18]
    refused = run_python(home, *command, "limits.most=many", cwd=home, env=env, code=1)
    assert refused.stderr.splitlines() == [refused.stderr.strip()]


@pytest.fixture
def example(tmp_path):
    """The example's arguments, with a model that has a call of the tool among its words."""
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    write_tiny_model(tmp_path / "tiny", ["add(1, 1)", "0", "1", "2"], template=template)
    copy = shutil.copytree(EXAMPLE, tmp_path / "example")
    sizes = "task.largest=1", "task.held_out=0", "sampling.max_new_tokens=1", "turns=3"
    given = f"recipe={copy}/calculator.py:train", f"model={tmp_path}/tiny"
    return [copy / "config.yaml", *given, *sizes, "training.learning_rate=3e-3", *ONE_THREAD]


@pytest.mark.long
def test_the_example_outlives_kills_and_notices_an_edit(cluster, example, tmp_path, run_dir):
    calm, env = tmp_path / "calm", {"RAY_ADDRESS": cluster}
    train_here(*example, "steps=30", f"run_dir={calm}")
    assert max(row["turns"] for row in metrics(calm)) > 1
    assert len({row["reward"] for row in metrics(calm)}) > 1
    assert json.loads(cli("doctor", *example, "--json").stdout)["ok"]
    command = "-m", "raykeep.run", *example, f"run_dir={run_dir}"
    with Job(tmp_path, *command, "steps=30", env=env) as job:
        job.until(lambda: status(run_dir)["step"] >= 2, "step 2")
        assert job.process.num_threads() == 1  # or a signal could pass it by
        kill_actor(run_dir, "policy")
        job.until(lambda: "no step lost" in job.stderr, "the recovery")
        os.kill(status(run_dir)["driver_pid"], signal.SIGKILL)
        job.finish()
    assert incidents(run_dir, "actor") == ["policy", "driver"]
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))

    assert "turns was 3 and is now 1" in cli("run", *command[2:], "turns=1").stderr
    code = tmp_path / "example/calculator.py"
    code.write_text(code.read_text().replace("exact_match", "math"))
    edited = run_python(tmp_path, *command, "steps=31", env=env, code=1)
    assert "recipe_code was 'calculator.py" in edited.stderr
    run_python(tmp_path, *command, "steps=31", "turns=1", "--allow-change", env=env)
    assert metrics(run_dir)[-1]["turns"] == 1


@pytest.mark.drills
@pytest.mark.timeout(600)
def test_the_example_passes_a_drill(example, tmp_path):
    options = "--json", "--faults=4", "--kinds=kill,segfault", "--dir", tmp_path / "drills"
    job = run_python(tmp_path, "-m", "raykeep", "drill", *options, *example, "steps=10")
    [played] = json.loads(job.stdout)["rounds"]
    assert ([each["verdict"] for each in played["results"]], played["problems"]) == (
        ["right"] * 4,
        [],
    )
