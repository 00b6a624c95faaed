"""`raykeep doctor`, under real limits where a test may set them."""

import json
import subprocess
import sys

import pytest

from raykeep.cli.recipe import checks_for, read_config
from raykeep.probe.logind import kills_at_logout
from tests.support.faults import on_small_disk
from tests.support.runs import ROOT, cli


def model_of(folder, parameters):
    """Only the header is read."""
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    header = json.dumps({"w": {"shape": [parameters], "dtype": "BF16"}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return f"model={folder}"


def doctor(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "raykeep", "doctor", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    return {check["name"]: check for check in report["checks"]}


def test_a_model_that_cannot_fit_is_refused_before_anything_is_made(tmp_path, run_dir):
    small, huge = model_of(tmp_path / "small", 10**6), model_of(tmp_path / "huge", 10**15)
    fits = doctor("grpo", small, f"run_dir={run_dir}")
    machine = ["memory", "shm", "threads", "files", "disk", "storage", "logout", "tier"]
    assert list(fits) == [*machine, "data", "prompt"]  # the model has no tokenizer
    assert "problem" not in [check["level"] for check in fits.values()]
    found = doctor("grpo", huge, f"run_dir={run_dir}")
    assert (found["memory"]["level"], found["disk"]["level"]) == ("problem", "problem")
    refusal = cli("run", "grpo", huge, "--detach", f"run_dir={run_dir}")
    assert (refusal.returncode, "the job needs about" in refusal.stderr) == (1, True)
    assert not run_dir.exists()


@pytest.mark.parametrize(("keep", "level"), [(2, "ok"), (9, "warning")])
def test_room_for_the_checkpoints_kept_and_a_folder_on_tmpfs(tmp_path, keep, level):
    (disk := tmp_path / "a disk").mkdir()
    overrides = (
        model_of(tmp_path / "model", 10**6),
        f"run_dir={disk}/a/b",
        f"checkpoint.keep={keep}",
    )
    found = doctor("grpo", *overrides, prefix=on_small_disk(disk, "64m"))
    assert (found["disk"]["level"], found["storage"]["level"]) == (level, "warning")
    assert "is on tmpfs" in found["storage"]["text"]


def test_small_shared_memory_and_low_limits(run_dir):
    prefix = [*on_small_disk("/dev/shm", "64m"), "prlimit", "--nofile=100", "--nproc=50"]
    found = doctor(prefix=prefix)
    levels = [found[name]["level"] for name in ("shm", "threads", "files")]
    assert (levels, "64 MiB" in found["shm"]["text"]) == (["warning", "warning", "problem"], True)
    command = [*prefix[:-2], sys.executable, "-m", "raykeep", "guard", "--dir", run_dir, "true"]
    assert b"warning: /dev/shm has 64 MiB" in subprocess.run(command, capture_output=True).stderr


SESSION = "0::/user.slice/user-1000.slice/session-4.scope\n"


@pytest.mark.parametrize(
    ("cgroup", "main", "drop_in", "expected"),
    [
        (SESSION, "KillUserProcesses=yes", "", True),
        (SESSION, "KillUserProcesses=yes", "KillUserProcesses = no", False),
        (SESSION, "KillUserProcesses=yes\nKillExcludeUsers=ml", "KillExcludeUsers=root", False),
        (SESSION, "KillUserProcesses=no\nKillOnlyUsers=ml", "", True),
        (SESSION, "#KillUserProcesses=no", "", None),
        ("0::/system.slice/slurmd.service\n", "KillUserProcesses=yes", "", False),
    ],
)
def test_the_login_managers_settings(tmp_path, cgroup, main, drop_in, expected):
    files = {
        "proc/self/cgroup": cgroup,
        "etc/systemd/logind.conf": f"[Login]\n{main}\n",
        "etc/systemd/logind.conf.d/9.conf": f"[Login]\n{drop_in}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert kills_at_logout("ml", tmp_path) is expected


def test_the_disk_estimate_counts_the_kept_snapshots(tmp_path, run_dir):
    def disk(*more):
        config = read_config("grpo", [model, f"run_dir={run_dir}", "steps=1000", *more])
        return next(check.text for check in checks_for(config) if check.name == "disk")

    model = model_of(tmp_path / "model", 1 << 28)
    kept = "snapshots.every=100", "snapshots.keep=3", "snapshots.best=reward"
    assert "will hold about 12.0 GiB" in disk()
    assert "about 28.0 GiB with 4 kept snapshots" in disk(*kept)
