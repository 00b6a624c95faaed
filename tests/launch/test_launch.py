"""`raykeep launch` on commands that need no Ray. A small script stands in for an integration."""

import json
import os
import sys
import venv

import pytest

from tests.support.runs import cli, incidents, run_python, status

TRAINER = """
import os, sys, time
from pathlib import Path
from raykeep.launch import checkpointed
from raykeep.launch.training import Training, ending_plainly

checkpointed.ended_actors = list  # as there is no Ray
name, event = sys.argv[1], Path("event")
with ending_plainly():
    training = Training({"name": name})
    run = training.with_checkpoints(["it is a stand-in"])
    first = int(run.checkpoint.name) if run.checkpoint else 0
    with run.running(first, lambda: None):
        for step in range(first + 1, 5):
            run.on_step(step - 1, 4)
            if step == 4 and event.exists():
                code = event.read_text()
                event.unlink()
                exec(code)
            if step % 2 == 0:
                run.on_saved(Path(name, str(step)), step)
        run.on_step(4, 4)
    training.finish()
print(name, "has trained in", training.path.name, "from", first)
"""


def launch(folder, script, *flags, code=0, **env):
    (folder / "trainer.py").write_text(TRAINER)
    words = "-m", "raykeep", "launch", "--dir", "run", *flags, "--", "bash", "-c", script
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"} | env
    return run_python(folder, *words, cwd=folder, code=code, env=env)


@pytest.mark.parametrize("flags", [(), ("--no-trace",)])
def test_a_death_behind_a_pipe_is_restarted_before_the_script_goes_on(tmp_path, run_dir, flags):
    (tmp_path / "event").write_text("os.kill(os.getpid(), 9)")
    job = launch(tmp_path, "python trainer.py a | tee log; sleep 1; echo then >> after", *flags)
    assert "a has trained in run from 2" in job.stdout
    assert job.stderr.count("raykeep: level Checkpoints") == 1
    assert (tmp_path / "after").read_text() == "then\n"
    assert incidents(run_dir, "actor", "step", "steps_lost") == [("driver", 3, 1)]
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("finished", 4)


def test_a_training_that_the_script_leaves_in_the_background_is_kept(tmp_path, run_dir):
    (tmp_path / "event").write_text("os.kill(os.getpid(), 9)")
    launch(tmp_path, "nohup python trainer.py a > log 2>&1 & sleep 0.1")
    assert "a has trained in run from 2" in (tmp_path / "log").read_text()
    assert incidents(run_dir, "actor", "cause") == [("driver", "killed")]


def test_a_helper_that_a_finished_training_has_killed_is_not_blamed_later(tmp_path, run_dir):
    helper = "import subprocess; p = subprocess.Popen(['sleep', '9']); time.sleep(1); p.kill()"
    (tmp_path / "event").write_text(helper)
    launch(tmp_path, "python trainer.py a; python -c 'raise SystemExit(3)'", code=3)
    assert incidents(run_dir, "cause") == ["exit"]
    assert status(run_dir)["state"] == "failed"


def test_each_training_keeps_its_folder_when_the_script_skips_one(tmp_path):
    job = launch(tmp_path, "python trainer.py a; python trainer.py b")
    assert job.stdout.splitlines() == ["a has trained in run from 0", "b has trained in 2 from 0"]
    assert launch(tmp_path, "python trainer.py b").stdout == "b has trained in 2 from 4\n"


def test_another_job_does_not_go_on_from_this_folders_checkpoints(tmp_path, run_dir):
    launch(tmp_path, "python trainer.py a")
    job = launch(tmp_path, "python trainer.py b | cat", code=1)
    assert "name was 'a' and is now 'b'" in job.stderr
    assert "Traceback" not in job.stderr
    assert incidents(run_dir, "cause") == []


def test_a_step_that_never_ends_is_a_hang(tmp_path, run_dir):
    (tmp_path / "event").write_text("while True: time.sleep(0.01)")
    job = launch(tmp_path, "python trainer.py a", RAYKEEP_TEST_TIMEOUTS='{"stalled": 1}')
    assert "from 2" in job.stdout
    assert incidents(run_dir, "cause", "step", "steps_lost") == [("hang", 3, 1)]
    assert "trainer.py" in incidents(run_dir, "stacks")[0]


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 7")
    code = (
        "import sitecustomize, sys; print(sitecustomize.MINE, 'raykeep.launch.hook' in sys.modules)"
    )
    job = launch(tmp_path, f'python -c "{code}"', PYTHONPATH=str(tmp_path / "site"))
    assert job.stdout == "7 True\n"


def test_a_python_without_raykeep_is_named(tmp_path, run_dir):
    venv.create(tmp_path / "bare")
    job = launch(tmp_path, "bare/bin/python -c pass", PYTHONPATH="")
    assert "level Restarts" in job.stderr
    assert "bare/bin/python (No module named 'raykeep') cannot import raykeep" in job.stderr
    assert status(run_dir)["level"]["name"] == "Restarts"


def test_guards_flags_give_the_level_checkpoints(tmp_path):
    script = "echo from $1; mkdir -p c/1; echo x > c/1/f; [ $1 ] || kill -9 $$"
    job = launch(tmp_path, script, "--checkpoints=c/*", "--resume-with=bash {}")
    assert job.stdout == "from\nfrom c/1\n"
    assert "level Checkpoints" in job.stderr


def test_a_secret_in_the_command_is_not_stored(tmp_path, run_dir):
    secret = "hf_" + "aB3x" * 9
    launch(tmp_path, f"HF_TOKEN={secret} python trainer.py a --token={secret}")
    stored = [path for path in run_dir.rglob("*") if path.is_file()]
    assert stored
    assert not [path for path in stored if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bash", "-x", "train.sh"], "needs a command after two dashes"),
        (["trainer.nnodes=2", "--", "true"], "takes only snapshots.* and divergence.*"),
        (["snapshots.evry=2", "--", "true"], "did you mean snapshots.every?"),
    ],
)
def test_a_wrong_command_line_is_refused(run_dir, words, message):
    result = cli("launch", "--dir", run_dir, *words)
    assert (result.returncode, message in result.stderr) == (1, True)
    assert not run_dir.exists()


def test_doctor_ends_a_script_before_it_takes_its_run_folder(tmp_path):
    script = f"import raykeep\nwith raykeep.start({str(tmp_path / 'own')!r}): print('trains')"
    report = json.loads(cli("doctor", "--json", "--", sys.executable, "-c", script).stdout)
    assert report["checks"][-1]["text"].startswith("level Actors")
    assert not (tmp_path / "own").exists()


def test_doctor_shows_why_a_command_fails():
    result = cli("doctor", "--", sys.executable, "-c", "import no_such_trainer")
    assert (result.returncode, "no_such_trainer" in result.stdout) == (1, True)


def test_the_hook_needs_no_pythonpath_where_raykeep_is_installed(tmp_path):
    code = "import sys; print('raykeep.launch.hook' in sys.modules)"
    assert launch(tmp_path, f'PYTHONPATH= python -c "{code}"').stdout == "True\n"
    assert run_python(tmp_path, "-c", code).stdout == "False\n"


@pytest.mark.parametrize(
    ("event", "deaths"),
    [
        ("import atexit; atexit.register(os.kill, os.getpid(), 9)", 0),
        ("print = lambda *_: os.kill(os.getpid(), 9)", 1),
    ],
    ids=["as Python exits", "in the program's own code"],
)
def test_a_kill_after_the_training_is_a_death_unless_the_program_had_ended(
    tmp_path, run_dir, event, deaths
):
    (tmp_path / "event").write_text(event)
    assert "a has trained" in launch(tmp_path, "exec python trainer.py a").stdout
    assert (status(run_dir)["state"], incidents(run_dir, "cause")) == (
        "finished",
        ["killed"] * deaths,
    )


def test_a_second_training_that_fails_behind_a_pipe_before_it_begins_fails_the_job(
    tmp_path, run_dir
):
    (tmp_path / "typo.py").write_text(
        "import time\nfrom raykeep.launch import hook\ntime.sleep(1)  # as its imports would take\n"
        "hook._attach('verl', 'os:getpid')\nraise KeyError('no such setting')"
    )
    job = launch(tmp_path, "python trainer.py a | cat; python typo.py | cat", code=1)
    assert ("a has trained" in job.stdout, status(run_dir)["state"]) == (True, "failed")
