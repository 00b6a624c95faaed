"""What a user gets who installs raykeep, away from the checkout."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.support.made_run import MadeRun
from tests.support.runs import BARE_RAY, ROOT, status
from tests.support.tiny_model import tiny_overrides


def run_on_a_terminal(command, **options):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, **options) as process:
        os.close(theirs)
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0, screen
    return screen.decode()


@pytest.mark.timeout(400)
def test_a_wheel_runs_the_bundled_config_with_a_progress_bar(tiny_model, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", tmp_path / "site", ROOT], check=True)
    path = f"{tmp_path / 'site'}:{BARE_RAY['PYTHONPATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}}
    where = "from raykeep.cli.config import locate; print(locate('conf/grpo.yaml'))"
    found = subprocess.check_output([sys.executable, "-c", where], text=True, **options)
    assert found.strip() == str(tmp_path / "site/raykeep/conf/grpo.yaml")

    arguments = ["run", "conf/grpo.yaml", *tiny_overrides(tiny_model), "steps=3"]
    screen = run_on_a_terminal([tmp_path / "site/bin/raykeep", *arguments], **options)
    assert re.search(r"\rstep 3/3 \|\S+\| 00:00 left, reward \d", screen)
    assert status(tmp_path / "runs/grpo")["state"] == "finished"
    report = [tmp_path / "site/bin/raykeep", "panel", "runs/grpo", "--html", "report.html"]
    subprocess.run(report, check=True, **options)
    assert "The MIT License" in (tmp_path / "report.html").read_text()  # the chart library's


WITHOUT = """
import sys
for name in sys.argv[1].split():
    sys.modules[name] = None
"""


OF_THE_RECIPES = "datasets huggingface_hub math_verify peft pyarrow tensorboardX transformers vllm"


def printed_without(absent, code, folder):
    command = [sys.executable, "-c", WITHOUT + code, absent]
    return subprocess.check_output(command, text=True, cwd=folder)


@pytest.mark.slow
def test_checkpoints_work_without_ray(tmp_path):
    code = "import raykeep.checkpoint as c; c.save([7], 'c'); print(c.load([], 'c'))"
    assert printed_without("ray omegaconf", code, tmp_path) == "[7]\n"


def test_status_works_without_ray_and_torch(tmp_path, run_dir):
    MadeRun(run_dir).add_steps(7)
    code = "from raykeep.cli.main import main; sys.exit(main(['status', 'run', '--json']))"
    report = json.loads(printed_without("ray torch", code, tmp_path))
    assert (report["state"], report["step"]) == ("finished", 7)


@pytest.mark.slow
def test_the_core_imports_none_of_the_recipes_libraries(tmp_path):
    code = """
import importlib, pkgutil, raykeep
names = [each.name for each in pkgutil.walk_packages(raykeep.__path__, "raykeep.")]
print(*(importlib.import_module(name).__name__ for name in names if ".recipes" not in name))
"""
    imported = printed_without(OF_THE_RECIPES, code, tmp_path).split()
    assert {"raykeep.driver.start", "raykeep.cli.export", "raykeep.checkpoint.plugin"} < set(
        imported
    )
