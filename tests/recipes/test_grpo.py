import json
import os
import signal
import statistics
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.faults import wait_for
from tests.support.grpo import ACTORS, GRPO, run_with_kills, train_here, weights
from tests.support.runs import (
    Job,
    cli,
    explained,
    incidents,
    metrics,
    run_python,
    status,
    survivors,
)
from tests.support.terminal import Terminal, python
from tests.support.tiny_model import tiny_overrides

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def wait_for_a_step(run_dir):
    step = status(run_dir)["step"]
    wait_for(lambda: status(run_dir)["step"] > step, "a step", timeout=300)


def stop_by_a_signal_to_every_process(tmp_path, run_dir, command, cluster):
    before = status(run_dir)["step"]
    with Job(tmp_path, *command, env={"RAY_ADDRESS": cluster}) as job:
        wait_for_a_step(run_dir)
        everyone = job.signal_everything(signal.SIGTERM)
        job.finish(75)
    assert survivors(everyone) == []
    assert "last time, driver died" in job.stderr
    assert f"after step {before} of" in job.stderr
    now = status(run_dir)
    assert (now["state"], now["cause"]) == ("stopped", "terminated")
    assert f"SIGTERM from process {os.getpid()} " in now["evidence"][0]
    assert incidents(run_dir, "actor") == [*ACTORS, "driver"]


def stop_by_ctrl_c(run_dir, command, cluster):
    with Terminal() as terminal:
        terminal.run(f"RAY_ADDRESS={cluster} {python(*command)}; echo status=$?")
        wait_for_a_step(run_dir)
        terminal.type("\x03")
        terminal.expect("status=75")
    assert "Traceback" not in terminal.screen
    found = explained(run_dir)
    assert (found["state"], found["cause"]) == ("stopped", "interrupted")
    assert "from the kernel" in found["evidence"][0]


def run_on(cluster, folder, *command, code=0):
    return run_python(folder, *command, code=code, env={"RAY_ADDRESS": cluster})


@pytest.fixture(scope="module")
def calm(cluster, tiny_model, tmp_path_factory):
    """An undisturbed run, finished at 30 steps and again at 70, and its results at both."""
    folder = tmp_path_factory.mktemp("calm")
    command = (*GRPO, f"run_dir={folder / 'run'}", *tiny_overrides(tiny_model))
    train_here(*command[2:], "steps=30")
    results = {30: (weights(folder / "run"), metrics(folder / "run"))}
    assert "step 70/70, 00:00 left, reward" in run_on(cluster, folder, *command, "steps=70").stderr
    results[70] = weights(folder / "run"), metrics(folder / "run")
    return SimpleNamespace(command=command, results=results)


def test_a_finished_run_goes_on_only_for_a_larger_steps(cluster, calm, tmp_path):
    _, rows = calm.results[70]
    assert [row["step"] for row in rows] == list(range(70))
    rewards = [row["reward"] for row in rows]
    assert statistics.mean(rewards[-10:]) > statistics.mean(rewards[:10]) + 0.1

    again = run_on(cluster, tmp_path, *calm.command, "steps=70")
    assert "already finished 70 steps" in again.stdout
    refusal = run_on(cluster, tmp_path, *calm.command, "seed=1", "training.clip=0.3", code=1)
    assert "seed was 0 and is now 1; training.clip was 0.2 and is now 0.3" in refusal.stderr


@pytest.mark.parametrize("with_stops", [False, pytest.param(True, marks=pytest.mark.long)])
def test_kills_and_stops_change_nothing(cluster, calm, tiny_model, tmp_path, run_dir, with_stops):
    command = run_with_kills(tmp_path, run_dir, [*tiny_overrides(tiny_model), "steps=70"], every=3)
    if with_stops:
        stop_by_a_signal_to_every_process(tmp_path, run_dir, command, cluster)
        stop_by_ctrl_c(run_dir, command, cluster)
    run_on(cluster, tmp_path, *command)
    assert (weights(run_dir), metrics(run_dir)) == calm.results[70]
    assert incidents(run_dir, "actor", "cause", "outcome")[len(ACTORS) :] == [
        ("driver", "killed", "recovered")
    ]

    assert "as of step 70 of 70" in cli("export", run_dir, tmp_path / "exported").stdout
    assert (tmp_path / "exported/model.safetensors").read_bytes() == weights(run_dir)
    assert cli("verify", run_dir).returncode == 0

    report = json.loads(cli("status", run_dir, "--json").stdout)
    assert (report["state"], report["step"]) == ("finished", 70)
    assert {actor["name"]: actor["restarts"] for actor in report["actors"]} == dict.fromkeys(
        ACTORS, 1
    )
    assert "finished, 70 of 70 steps" in cli("status", run_dir).stdout


@pytest.mark.drills
def test_losing_the_terminal_the_driver_and_the_raylet_changes_nothing(calm, tiny_model, run_dir):
    with Terminal() as terminal:
        terminal.run(python(*GRPO, f"run_dir={run_dir}", *tiny_overrides(tiny_model), "steps=30"))
        wait_for_a_step(run_dir)
        terminal.hang_up()
        supervisor = psutil.Process(status(run_dir)["supervisor"]["pid"])
        for victim in ("driver", "raylet"):
            wait_for_a_step(run_dir)
            launch, driver = supervisor.children(recursive=True), status(run_dir)["driver_pid"]
            pid = (
                driver if victim == "driver" else next(p.pid for p in launch if p.name() == victim)
            )
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda old=driver: status(run_dir)["driver_pid"] not in (old, None), "another")
            assert survivors(launch) == []
        wait_for(lambda: status(run_dir)["state"] != "running", "the end", timeout=300)
    assert (weights(run_dir), metrics(run_dir)) == calm.results[30]
    assert incidents(run_dir, "actor", "cause", "outcome") == [
        ("driver", "killed", "recovered"),
        ("raylet", "node_lost", "recovered"),
    ]
    assert "SIGKILL" in incidents(run_dir, "evidence")[-1][0]
    assert "The model is in" in (run_dir / "output.log").read_text()


@pytest.mark.pretrained
def test_the_default_run_learns_and_leaves_a_model(tmp_path, run_dir):
    job = run_python(tmp_path, *GRPO, f"run_dir={run_dir}")
    summary = status(run_dir)["summary"]
    assert summary["held_out_after"] >= summary["held_out_before"] + 0.3
    assert f"{summary['held_out_after']:.2f} after" in job.stdout

    model = AutoModelForCausalLM.from_pretrained(run_dir / "model")
    tokenizer = AutoTokenizer.from_pretrained(run_dir / "model")
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": "What is 2 + 4?"}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = model.generate(**inputs, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :]
    assert "6" in tokenizer.decode(answer)

    again = run_python(tmp_path, *GRPO, f"run_dir={run_dir}", "steps=13")
    assert "check of the resume: identical" in again.stderr
    assert "step 13/13" in again.stderr
