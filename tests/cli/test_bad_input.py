"""One message that names the cause, a non-zero exit, and no traceback."""

import os
import shutil

import pytest

from raykeep.cli.config import build, locate, read_layers
from raykeep.cli.main import main
from raykeep.recipes.config import Task
from raykeep.recipes.grpo.config import GrpoConfig
from tests.support.runs import run_python, status
from tests.support.tiny_model import tiny_overrides

ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments):
        before = os.listdir()
        assert main([*map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert os.listdir() == before
        return line

    return refusal


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("stepz=3", "unknown key stepz; did you mean steps?"),
        ("training.learning-rate=1", "did you mean training.learning_rate?"),
        ("steps=many", "steps: Value 'many'"),
        ("steps=2.5", "steps: Value '2.5'"),
        ("steps=", "steps"),
        ("steps=0", "steps must be at least 1"),
        ("steps", "must have the form key=value"),
        ("steps=[1", "steps=[1"),
        ("steps=${nothing}", "nothing"),
        ("training=3", "training is a section"),
        ("model.name=x", "model takes a single value"),
        ("training.clip=nan", "training.clip must be above 0"),
        ("sampling.group_size=1", "sampling.group_size must be at least 2"),
        ("rollout.micro_batch=0", "rollout.micro_batch must be at least 1, not 0"),
        ("seed=4294967296", "seed must be below 4294967296, not 4294967296"),
        ("policy.resources.GPU=1", "of resources other than CPU and GPU, not {'GPU': 1.0}"),
        ("policy.num_gpus=1.5", "policy.num_gpus must be"),
        ("task.held_out=99", "task.held_out must be at most 50"),
        ("rollout.engine=sglang", "rollout.engine must be transformers or vllm"),
        ("rollout.tensor_parallel=2", "must be 1 unless rollout.engine is vllm"),
        ("data.path=a.csv", "data.path needs reward.functions"),
        ("reward.functions=math", "reward.functions takes a list"),
        ("reward.weights=[1,2]", "one finite number for each"),
        ("recipe=ppo", "unknown recipe 'ppo'"),
        ("training.loss_type=ppo", "training.loss_type must be grpo or dapo or dr_grpo"),
        ("training.clip_high=0", "training.clip_high must be above 0"),
        pytest.param(f"seed={'[' * 5000}", "nested more than 32 levels", id="deep value"),
        pytest.param(f"{'a.' * 5000}a=1", "nested more than 32 levels", id="deep key"),
        ("model=./absent", "there is no folder ./absent"),
        ("model=.", "has no config.json"),
        ("model=not a name", "model: not a name is not a folder"),
    ],
)
def test_a_bad_override_is_named(refusal, override, words):
    assert words in refusal("run", "conf/grpo.yaml", override)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "must hold lines of the form"),
        (b"- steps", "must hold lines of the form"),
        (b"steps: 1\nseed: 1\nsteps: 2\n", "line 3: found duplicate key steps"),
        (b"task:\n\tlargest: 1\n", "line 2"),
        (b"steps: 1\n# caf\xe9\n", "line 2: not UTF-8"),
        (b"steps: 1\x00", "line 1: it has a NUL byte"),
        (b"steps: 1\x01", "unacceptable character"),
        (b"data:\n  path: *.parquet", "line 2: expected alphabetic or numeric character"),
        (b"data:\n  path: *.parquet", "put a value that begins with * in quotation marks"),
        (b"seed: &a [*a]", "job.yaml"),
        pytest.param(b"seed: " + b"[" * 500_000, "nested more than 32 levels", id="deep list"),
        pytest.param(b"seed: " + b"{a: " * 40 + b"}" * 40, "nested more than 32", id="deep keys"),
        pytest.param(b"seed: " + b"${a:" * 900 + b"}" * 900, "nested", id="deep interpolation"),
        pytest.param(b"# a\n" * 300_000, "larger than 1 MiB", id="large"),
        pytest.param(ALIASES.encode(), "more than 10,000 keys and values", id="aliases"),
        (b"steps: 1\nmodel: m\n", "run_dir is required"),
    ],
)
def test_a_bad_file_is_named(refusal, tmp_path, text, words):
    (tmp_path / "job.yaml").write_bytes(text)
    line = refusal("run", "job.yaml")
    assert "job.yaml" in line
    assert words in line


def test_a_missing_file_or_run_is_named(refusal):
    assert "no config file conf/ppo.yaml" in refusal("run", "conf/ppo.yaml")
    assert "absent does not exist" in refusal("status", "absent")
    assert "is not a raykeep run folder" in refusal("status", ".")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = locate("grpo").read_text().replace("\n", "\r\n")
    (tmp_path / "job.yaml").write_bytes(text.encode(encoding))
    found, bundled = (
        build(GrpoConfig, read_layers(p, [])) for p in (tmp_path / "job.yaml", locate("grpo"))
    )
    assert (
        found
        == bundled
        == GrpoConfig(run_dir="runs/grpo", steps=12, model=found.model, task=Task(system=""))
    )


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model=nobody/no-such-model", "model: nobody/no-such-model is not a folder"),
        ("run_dir=/proc/run", "cannot write the run folder /proc/run"),
        ("checkpoint.budget=lots", "the budget 'lots' is not a size"),
        ("rollout.num_cpus=9999", "rollout asks for 9999 CPU"),
        ("model={broken}", "cannot be loaded"),
    ],
)
def test_the_command_stops_before_training(cluster, tiny_model, tmp_path, run_dir, override, words):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 100)
    overrides = [*tiny_overrides(tiny_model), f"run_dir={run_dir}", override.format(broken=broken)]
    environment = {"RAY_ADDRESS": cluster, "HF_HUB_OFFLINE": "1"}
    job = run_python(tmp_path, "-m", "raykeep.run", "grpo", *overrides, code=1, env=environment)
    assert (job.stdout + job.stderr).count(words) == 1
    assert "Traceback" not in job.stdout + job.stderr
    assert status(run_dir)["step"] == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [("stop", "SECONDS (default: the run's own)"), ("export", "A of an adapter")],
)
def test_the_help_of_a_flag_is_its_own(command, words, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert words in " ".join(capsys.readouterr().out.split())
