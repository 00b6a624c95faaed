import importlib.util
import json
import os
import shutil
import signal

import psutil
import pytest
import torch
from safetensors.torch import load, load_file

from raykeep.store.folder import RunFolder
from tests.support.exports import contents, logits, opened
from tests.support.faults import Faults
from tests.support.grpo import weights
from tests.support.runs import (
    Job,
    actor_status,
    cli,
    explained,
    incidents,
    metrics,
    run_python,
    status,
)
from tests.support.verl_job import (
    ACTOR,
    PLAIN,
    PPO,
    broken_rules,
    environment,
    overrides,
    prompts,
    pushes,
    write_task,
)

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


def plain_verl(folder, words):
    (folder := folder / "plain").mkdir()
    faults = Faults(folder / "faults")
    run_python(folder, *PLAIN, *words, env=environment(faults, "verl_repeat"), cwd=folder)
    return faults


def kept(folder, faults, words):
    command = "-m", "raykeep", "verl", "--dir", folder / "run", *words
    return Job(folder, *command, env=environment(faults, "verl_repeat"), cwd=folder)


def at_step(job, run_dir, step):
    job.until(lambda: status(run_dir)["step"] >= step, f"step {step}")


def hold_at(job, faults, point):
    """Returns once the server has stopped itself at that point, so that the job stands still."""
    faults.arm(point, sig=signal.SIGSTOP)
    job.until(lambda: not any(each.startswith(point) for each in faults.armed()), point)


def kill_the_driver(run_dir):
    os.kill(json.loads((run_dir / "run.json").read_text())["driver_pid"], signal.SIGKILL)


def assert_no_push_was_old(faults):
    steps = [step for step, _ in pushes(faults)]
    assert steps == sorted(steps)


def test_verl_ends_with_its_own_weights_after_kills(task, tmp_path, run_dir, faults):
    """Its defaults, the V1 trainer on FSDP1. The driver dies at the end of an epoch."""
    words = overrides(task, steps=6, strategy="fsdp", v1=True)
    expected = plain_verl(tmp_path, words)
    faults.of(1).arm("push-2")
    faults.arm("generate-2")
    with kept(tmp_path, faults, words) as job:
        hold_at(job, faults, "generate-4")
        kill_the_driver(run_dir)
        job.finish()
    assert dict(pushes(faults)) == dict(pushes(expected))
    assert (len(set(pushes(faults))), broken_rules(faults)) == (7, [])
    assert_no_push_was_old(faults)
    assert incidents(run_dir, "actor", "step", "cause", "outcome", "check", "steps_lost") == [
        ("policy/1", 1, "killed", "recovered", "identical", 0),
        ("server_0", 2, "killed", "recovered", None, 0),
        ("driver", 4, "killed", "recovered", "identical", 0),
    ]
    rows = metrics(run_dir)
    assert [each["training/global_step"] for each in rows] == [1, 2, 3, 4, 5, 6]
    assert all("critic/score/mean" in each for each in rows)
    assert explained(run_dir)["cause"] == "killed"
    assert cli("export", run_dir, tmp_path / "out", "--step", 6).returncode == 0
    assert torch.equal(logits(opened(tmp_path / "out")), logits(opened(run_dir / "model")))


@pytest.mark.verl
def test_the_legacy_trainers_ppo_does_too_and_after_a_stop(task, tmp_path, run_dir, faults):
    words = [*overrides(task, steps=10), *PPO, "trainer.test_freq=3", "trainer.save_freq=4"]
    expected = plain_verl(tmp_path, words)
    faults.of(0).arm("push-2")
    faults.arm("load-3")
    with kept(tmp_path, faults, words) as job:
        at_step(job, run_dir, 3)
        faults.arm("reward")
        hold_at(job, faults, "generate-5")
        server = psutil.Process(actor_status(run_dir, "server_0")["pid"])
        stopping = psutil.Popen([*job.process.cmdline()[:3], "stop", run_dir])
        job.until(RunFolder(run_dir).stop.exists, "the request")
        server.resume()
        job.finish(75)
        assert stopping.wait() == 0
    stopped_at = status(run_dir)["step"]
    assert (status(run_dir)["state"], 5 < stopped_at < 10) == ("stopped", True)
    with kept(tmp_path, faults, [*words, f"{ACTOR}.actor.optim.lr=1e-3"]) as job:
        assert "actor.optim.lr was 0.003 and is now 0.001" in job.finish(1).stdout + job.stderr
    with kept(tmp_path, faults, [*words, "trainer.test_freq=-1"]) as job:
        job.finish()
    assert set(pushes(faults)) == set(pushes(expected))
    assert incidents(run_dir, "outcome", "steps_lost") == [("recovered", 0)] * 3
    assert (incidents(run_dir, "actor")[2], broken_rules(faults)) == ("reward_loop_worker_0", [])
    with kept(tmp_path, faults, words) as job:
        job.finish()
    assert len(metrics(run_dir)) == 10


@pytest.mark.verl
@pytest.mark.parametrize(("strategy", "more"), [("fsdp2", ()), ("fsdp", PPO)], ids=["GRPO", "PPO"])
@pytest.mark.usefixtures("no_copies")
def test_the_v1_trainer_recovers_though_its_samples_are_gone(
    task, tmp_path, run_dir, faults, strategy, more
):
    words = [*overrides(task, steps=7, strategy=strategy, v1=True), *more]
    expected = plain_verl(tmp_path, words)
    faults.of(1).arm("push-3")
    faults.arm("generate-3")
    with kept(tmp_path, faults, words) as job:
        hold_at(job, faults, "generate-4")
        kill_the_driver(run_dir)
        job.finish()
    assert incidents(run_dir, "actor", "outcome", "check", "steps_lost") == [
        ("policy/1", "recovered", "identical", 0),
        ("server_0", "recovered", None, 0),
        ("driver", "recovered", "identical", 0),
    ]
    assert "replayed 0 calls" not in incidents(run_dir, "done")[0]
    assert prompts(faults) == prompts(expected)
    assert (set(pushes(faults)), broken_rules(faults)) == (set(pushes(expected)), [])
    assert_no_push_was_old(faults)


@pytest.mark.verl
def test_it_passes_a_drill(task, tmp_path, faults):
    kinds = "--kinds=kill,segfault,two,in_recovery,damaged_checkpoint,divergence"
    command = "-m", "raykeep", "drill", kinds, "--faults=6", "verl", *overrides(task, steps=8)
    job = run_python(tmp_path, *command, env=environment(faults), cwd=tmp_path)
    assert "PASSED" in job.stdout


@pytest.mark.verl
def test_it_is_rolled_back_forked_and_changed(task, tmp_path, run_dir, faults):
    words = [
        *overrides(task, steps=6),
        "snapshots.every=2",
        f"snapshots.mirror={tmp_path / 'mirror'}",
    ]

    def finish(folder, *more):
        with kept(folder, faults, [*words, *more]) as job:
            job.finish()
        return weights(folder / "run"), metrics(folder / "run")

    result, rows = finish(tmp_path)
    assert cli("export", run_dir, tmp_path / "out", "--step", 6).returncode == 0
    assert load_file(tmp_path / "out/model.safetensors").keys() == load(result).keys()
    assert cli("fork", run_dir, tmp_path / "fork/run", "--step", 2).returncode == 0
    assert cli("rollback", run_dir, "--step", 2).returncode == 0
    assert finish(tmp_path)[0] == result
    shutil.rmtree(run_dir)
    assert finish(tmp_path)[0] == result
    assert status(run_dir)["rollbacks"][-1]["by"] == "mirror"

    changed = f"{ACTOR}.actor.optim.lr=1e-2", f"{ACTOR}.actor.kl_loss_coef=0.5", "--allow-change"
    other, its_rows = finish(tmp_path / "fork", *changed, "snapshots.mirror=null")
    assert (its_rows[:2], other != result) == (rows[:2], True)
    assert [row["training/global_step"] for row in its_rows] == [1, 2, 3, 4, 5, 6]
    assert [row["actor/lr"] for row in its_rows] == pytest.approx([3e-3] * 2 + [1e-2] * 4)
    assert [row["actor/kl_coef"] for row in its_rows[2:]] == pytest.approx([0.5] * 4)
    with kept(tmp_path / "fork", faults, [*words, *changed, "data.train_batch_size=8"]) as job:
        assert "The run's state cannot take that change" in job.finish(1).stdout + job.stderr


@pytest.mark.verl
@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_a_lora_run_leaves_its_adapter(task, tmp_path, run_dir, faults, strategy):
    """verl's own checkpoints have the adapter too."""
    words = [*overrides(task, steps=2, strategy=strategy), "snapshots.every=1"]
    words += [f"{ACTOR}.model.lora_rank=4"]
    words += ["trainer.save_freq=1", "trainer.default_local_dir=ckpt"]
    with kept(tmp_path, faults, words) as job:
        job.finish()
    assert cli("export", run_dir, tmp_path / "first", "--step", 1).returncode == 0
    for step, ours in [(1, tmp_path / "first"), (2, run_dir / "model")]:
        merge = "-m", "verl.model_merger", "merge", "--backend=fsdp", f"--target_dir=merged{step}"
        run_python(tmp_path, *merge, f"--local_dir=ckpt/global_step_{step}/actor", cwd=tmp_path)
        theirs = load_file(tmp_path / f"merged{step}/lora_adapter/adapter_model.safetensors")
        found = load_file(ours / "adapter_model.safetensors")
        torch.testing.assert_close(
            {n: e.bfloat16() for n, e in found.items()}, theirs, rtol=0, atol=0
        )
        assert opened(ours).peft_config["default"].lora_alpha == 16
        assert not torch.equal(logits(opened(ours)), logits(opened(task / "model")))


@pytest.mark.verl
def test_verls_later_checkpoints_are_never_written_over(task, tmp_path, run_dir, faults):
    saves = tmp_path / "ckpt"
    words = [*overrides(task, steps=3), "snapshots.every=1", "trainer.save_freq=1"]
    words += [f"trainer.default_local_dir={saves}"]
    with kept(tmp_path, faults, words) as job:
        hold_at(job, faults, "load-2")  # which comes between verl's save and the step's commit
        assert ((saves / "global_step_2/data.pt").exists(), status(run_dir)["step"]) == (True, 1)
        kill_the_driver(run_dir)
        job.finish()
    assert [path.name for path in saves.glob("set-aside-*/*")] == ["global_step_2"]
    before = contents(saves)
    assert cli("fork", run_dir, tmp_path / "fork/run", "--step", 2).returncode == 0
    with kept(tmp_path / "fork", faults, words) as job:
        assert "written: global_step_3." in job.finish(1).stdout + job.stderr
    assert contents(saves) == before
