"""Has a released raykeep write the folders that every later one must open.

    RELEASED_PYTHON -m tests.releases.freeze tests/releases/COMMIT.tar.xz

Run it under `scripts/loopback_only.py`, from a folder that has `tests/` and no `raykeep/`, with a
Python that also has verl in a `site-packages` folder, by which raykeep tells a library. Beside
the folders, the archive has what that release made of them: the result of an undisturbed run, and
the answer of each command.
"""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import raykeep
from raykeep.store import documents, journal
from raykeep.store.bad_nodes import Avoided, BadPlace
from raykeep.store.folder import RunFolder
from raykeep.store.lineage import USER, Rollback
from raykeep.store.mark import read_mark
from tests.releases import jobs, later_jobs
from tests.support import verl_job
from tests.support.faults import Faults
from tests.support.runs import Job, kill_actor, metrics, run_python, status
from tests.support.tiny_model import TASK, tiny_overrides, write_tiny_coder, write_tiny_model

SCRIPTS = "lone", "group", "handles", "failed"
LATER_SCRIPTS = "patches", "payloads", "server", "steered", "fallback"
EXIT_STATUS = {"handles": 0, "failed": 1, "steered": 0, "fallback": 1}  # the others are killed
RECIPES = {
    "grpo": ["conf/grpo.yaml", *tiny_overrides("tiny")],
    "lora": ["conf/grpo.yaml", *tiny_overrides("tiny"), "lora.rank=2"],
    "cure": ["conf/cure.yaml", "model=coder", "data.path=tasks.json", "sampling.max_new_tokens=1"],
    "scored": [
        *("conf/grpo.yaml", *tiny_overrides("tiny"), "sampling.max_new_tokens=1"),
        *("data.path=sums.csv", "reward.functions=[exact_match]", "snapshots.best=reward"),
    ],
}
REWARD = "def score(solution_str, **_):\n    return float(solution_str.split().count('3'))\n"


def is_in_a_step(path):
    """Whether the policy's journal goes beyond the last finished step."""
    folder = RunFolder(path)
    log = folder.actor("policy").history.journal
    last = journal.segments(log)[-1]
    end = last + len(list(journal.read_segment(log, last)))
    return end > read_mark(folder).positions["policy"]


def freeze_scripts(home, logs, module, names):
    script = shutil.copy(module.__file__, logs)
    lines = run_python(logs, script, logs, *names, cwd=home).stdout.splitlines()
    for name, line in zip(names, lines, strict=True):
        with Job(logs, script, ".", "--cut", name, cwd=home) as job:
            if name in EXIT_STATUS:
                job.finish(EXIT_STATUS[name])
            else:
                job.until(lambda: "cut here" in job.stdout, "the cut")
        yield name, {"result": json.loads(line)[name], "metrics": metrics(logs / name)}


def steer(home, logs):
    """Forks `steered` and rolls it back. A copy is left as a kill in that rollback leaves it."""
    step = later_jobs.CUT_IN_STEP
    shutil.copytree(home / "steered", home / "rolling")
    request = Rollback(step, later_jobs.STEPS, time.time(), USER, 2, set_aside="set-aside/1-step-6")
    documents.write(RunFolder(home / "rolling").rollback, request)
    run_python(logs, "-m", "raykeep", "fork", "steered", "forked", "--step", step, cwd=home)
    run_python(logs, "-m", "raykeep", "rollback", "steered", "--step", step, cwd=home)
    place = BadPlace("another host", "3", "two faults", time.time(), ("GPU",))
    documents.write(RunFolder(home / "steered").bad_nodes, Avoided([place]))


def cut_in_a_step(job, path):
    job.until(lambda: status(path)["step"] >= 1, "a step")
    kill_actor(path, "rollout")
    step = status(path)["step"]
    job.until(lambda: status(path)["step"] > step, "the recovery")
    while job.signal_everything(signal.SIGSTOP) and not is_in_a_step(path):
        job.signal_everything(signal.SIGCONT)
        job.until(lambda: is_in_a_step(path), "an update")


def freeze_recipes(home, logs):
    write_tiny_model(home / "tiny")
    write_tiny_coder(home / "coder")
    (home / "tasks.json").write_text(json.dumps([TASK]))
    sums = [f"What is {a} + {b} ?,{a + b}\n" for a in range(4) for b in range(4)]
    (home / "sums.csv").write_text("".join(["prompt,answer\n", *sums]))
    for name, arguments in RECIPES.items():
        command = "-m", "raykeep.run", *arguments
        steps = 3 if name == "lora" else 1000
        with Job(logs, *command, f"run_dir={name}", f"steps={steps}", cwd=home) as job:
            job.finish() if name == "lora" else cut_in_a_step(job, home / name)
        arguments = [*arguments, f"steps={read_mark(RunFolder(home / name)).step + 3}"]
        run_python(logs, "-m", "raykeep.run", *arguments, f"run_dir={logs / name}", cwd=home)
        shutil.copy(logs / name / "model/model.safetensors", home / f"{name}.safetensors")
        yield name, {"arguments": arguments, "metrics": metrics(logs / name)}


def freeze_verl(home, logs):
    """On its default strategy, killed with a snapshot of each of its first steps."""
    (task := home / "verl-task").mkdir()
    verl_job.write_task(task)
    (task / "reward.py").write_text(REWARD)
    words = verl_job.overrides(Path(task.name), steps=4, strategy="fsdp")
    words = [each for each in words if "custom_reward_function.path" not in each]
    words += [f"reward.custom_reward_function.path={task.name}/reward.py", "snapshots.every=1"]
    faults = Faults(logs / "faults")
    command, options = ("-m", "raykeep", "verl"), {"env": verl_job.environment(faults), "cwd": home}
    run_python(logs, *command, "--dir", logs / "verl", *words, **options)
    shutil.copy(logs / "verl/model/model.safetensors", home / "verl.safetensors")
    faults.arm("generate-2", sig=signal.SIGSTOP)
    with Job(logs, *command, "--dir", "verl-run", *words, **options) as job:
        job.until(lambda: not faults.armed(), "the third step")
        job.until(lambda: status(home / "verl-run")["snapshots"][-1]["step"] == 2, "its snapshot")
    shutil.rmtree(home / "outputs", ignore_errors=True)  # Hydra's
    return {"verl-run": {"arguments": words}}


def freeze_guard(home, logs):
    script = "echo step 7; test -e once || { touch once; kill -9 $$; }; sleep 600"
    guard = "-m", "raykeep", "guard", "--dir", home / "guard", "--restarts=1", "--", "sh", "-c"
    with Job(logs, *guard, script, cwd=logs) as job:
        job.until(lambda: job.stdout.count("step 7") == 2, "the restart")
        job.process.send_signal(signal.SIGHUP)
        job.until(lambda: status(home / "guard")["signals"], "the signal")


def answers(home, name, logs):
    """On a copy, so that the stored folder is as its job left it."""
    shutil.copytree(home / name, (copy := logs / "copies") / name)

    def ask(*arguments):
        command = [sys.executable, "-m", "raykeep", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=copy)
        return {"code": done.returncode, "said": done.stdout + done.stderr}

    found = {
        "status": ask("status", name, "--json"),
        "verify": ask("verify", name, "--json"),
        "export": ask("export", name, f"{name}-model", "--base", home / "tiny"),
        "panel": ask("panel", name, "--html", f"{name}.html"),
    }
    if (weights := copy / f"{name}-model/model.safetensors").exists():
        found["export"]["sha256"] = hashlib.sha256(weights.read_bytes()).hexdigest()
    return found


def without_an_owner(member):
    if member.name.endswith((".leases/reserve", "__pycache__")):  # the first is a MiB of noise
        return None
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(archive):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as logs:
        home, logs = Path(home), Path(logs)
        expected = dict(freeze_scripts(home, logs, later_jobs, LATER_SCRIPTS))
        steer(home, logs)
        expected |= freeze_verl(home, logs)
        expected |= dict([*freeze_scripts(home, logs, jobs, SCRIPTS), *freeze_recipes(home, logs)])
        freeze_guard(home, logs)
        raykeep.checkpoint.save(jobs.plain_state(), home / "checkpoint")
        for name in [*expected, "forked", "rolling", "guard", "checkpoint"]:
            expected[name] = expected.get(name, {}) | answers(home, name, logs)
        (home / "expected.json").write_text(json.dumps(expected, indent=1))
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(home, ".", filter=without_an_owner)


if __name__ == "__main__":
    main(sys.argv[1])
