"""ms-swift and Sockeye under guard, each in an environment of its own that has no raykeep."""

import json
import os
import random
import re
import shlex
import signal

import pytest
import safetensors.torch
import torch

from tests.support.faults import wait_for
from tests.support.runs import ROOT, incidents, run_python, status
from tests.support.terminal import Terminal, python
from tests.support.tiny_model import write_tiny_model
from tests.support.trainer_job import free_port

pytestmark = [pytest.mark.guarded, pytest.mark.timeout(900)]


def through_a_hangup_and_a_kill(run_dir, flags, command, has_begun, has_saved):
    """Returns the log of a job whose terminal closes, and whose rank 1 is then killed."""

    def until(condition, what):
        def met():
            assert status(run_dir)["state"] in (None, "running"), (
                run_dir / "output.log"
            ).read_text()
            return condition()

        wait_for(met, what, timeout=400)

    guard = python(
        "-m", "raykeep", "guard", "--dir", run_dir, "--restarts=1", "--stall=200", *flags
    )
    with Terminal() as terminal:
        terminal.run(f"{guard} -- {shlex.join(map(str, command))}")
        until(lambda: terminal.screen and has_begun(), "the training")
        terminal.hang_up()
        until(has_saved, "a checkpoint")
        (victim,) = (p for p in status(run_dir)["supervisor"]["processes"] if p["rank"] == 1)
        os.kill(victim["pid"], signal.SIGKILL)
        wait_for(lambda: status(run_dir)["state"] != "running", "the end", timeout=600)
    now, log = status(run_dir), (run_dir / "output.log").read_text()
    assert (now["state"], now["signals"][0]["name"]) == ("finished", "SIGHUP"), log
    assert incidents(run_dir, "actor", "cause", "outcome") == [("rank 1", "killed", "restarted")]
    assert now["incidents"][0]["step"] > 0
    assert now["warnings"] == []
    return log


def test_ms_swift_ends_with_the_weights_of_an_undisturbed_run(tmp_path, run_dir):
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    model = write_tiny_model(tmp_path / "model", template=template)
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{a} + {b}"},
                {"role": "assistant", "content": f"{a + b}"},
            ]
        }
        for a in range(4)
        for b in range(4)
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 100))

    def swift(out):
        variables = f"NPROC_PER_NODE=2 MASTER_PORT={free_port()} OMP_NUM_THREADS=1 PYTHONPATH="
        variables += (
            f" GLOO_SOCKET_IFNAME=lo MODELSCOPE_CACHE={tmp_path}/cache HF_HOME={tmp_path}/hf"
        )
        options = f"""
            --model {model} --model_type llama --template default --check_model false
            --dataset {tmp_path}/data.jsonl --tuner_type full --torch_dtype float32 --use_cpu true
            --ddp_backend gloo --max_steps 200 --save_steps 20 --gradient_accumulation_steps 1
            --learning_rate 1e-3 --dataloader_num_workers 0 --report_to none
            --output_dir {out} --add_version false
        """
        return ["env", *variables.split(), ROOT / ".venv-swift/bin/swift", "sft", *options.split()]

    calm, out = tmp_path / "calm", tmp_path / "out"
    run_python(tmp_path, *swift(calm)[1:], python="env")
    flags = f"--checkpoints={out}/checkpoint-*", "--resume-with=--resume_from_checkpoint {}"
    has_saved = (out / "checkpoint-40/trainer_state.json").exists
    log = through_a_hangup_and_a_kill(run_dir, flags, swift(out), out.exists, has_saved)
    assert f"with --resume_from_checkpoint {out}/checkpoint-" in log
    then, now = (
        safetensors.torch.load_file(f / "checkpoint-200/model.safetensors") for f in (calm, out)
    )
    torch.testing.assert_close(now, then, rtol=0, atol=0)


def test_sockeye_ends_with_the_weights_of_a_run_that_was_resumed_by_hand(tmp_path, run_dir):
    dice, programs = random.Random(0), ROOT / ".venv-sockeye/bin"
    for name, count in (("train", 400), ("dev", 20)):
        lines = (" ".join(dice.choices("0123456789", k=dice.randint(2, 6))) for _ in range(count))
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
    train, dev, data = tmp_path / "train", tmp_path / "dev", tmp_path / "data"
    shared = "--shared-vocab", "--max-seq-len=8"
    prepare = "-s", train, "-t", train, "-o", data, *shared
    run_python(tmp_path, *prepare, python=programs / "sockeye-prepare-data")

    def sockeye(out, updates=600):
        launcher = (
            programs / "torchrun",
            "--no_python",
            "--nproc_per_node=2",
            f"--master_port={free_port()}",
        )
        options = f"""
            --prepared-data {data} -vs {dev} -vt {dev} -o {out} --use-cpu --dist --num-layers 1
            --transformer-model-size 16 --transformer-attention-heads 2 --num-embed 16
            --transformer-feed-forward-num-hidden 32 --batch-size 16 --batch-type sentence
            --checkpoint-interval 100 --max-updates {updates} --decode-and-evaluate 0
            --transformer-dropout-attention 0 --transformer-dropout-act 0 --embed-dropout 0
            --transformer-dropout-prepost 0
        """
        return [
            "env",
            "GLOO_SOCKET_IFNAME=lo",
            *launcher,
            programs / "sockeye-train",
            *shared,
            *options.split(),
        ]

    calm, out = tmp_path / "calm", tmp_path / "out"

    def has_saved():
        return "B=250" in (run_dir / "output.log").read_text()

    log = through_a_hangup_and_a_kill(run_dir, [], sockeye(out), (out / "log").exists, has_saved)
    assert "Maximum # of updates (600) reached" in log
    # Its own resume repeats a batch, so it never equals an undisturbed run.
    resumed_at = int(re.search(r"Training State: .* updates=(\d+)", log)[1])
    assert 200 <= resumed_at < 600
    for updates in (resumed_at, 600):
        run_python(tmp_path, *sockeye(calm, updates)[1:], python="env")
    then, now = (torch.load(folder / "params.00006") for folder in (calm, out))
    torch.testing.assert_close(now, then, rtol=0, atol=0)
