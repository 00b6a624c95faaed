import importlib.util
import os
import secrets
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from raykeep.store.folder import RunFolder
from tests.support.faults import wait_for
from tests.support.runs import ROOT, Job, cli, incidents, metrics, run_python, status
from tests.support.verl_job import environment, overrides, pushes, write_task

pytestmark = [
    pytest.mark.trainer,
    pytest.mark.verl,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]
# Plain Ray looks outward for its address, and its dashboard asks where it runs.
starts_plain_ray = pytest.mark.skipif(
    psutil.net_if_addrs().keys() != {"lo"}, reason="needs the network namespace of scripts/test"
)
CHANGED = "tests.support.verl_cpu,tests.support.verl_changed"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


def variables(faults, **more):
    path = f"{Path(sys.executable).parent}:{ROOT / '.venv/bin'}:{os.environ['PATH']}"
    return environment(faults) | {"PATH": path} | more


def launched(folder, faults, script, *flags, **more):
    (folder / "train.sh").write_text(script)
    command = "-m", "raykeep", "launch", "--dir", "run", *flags, "--", "bash", "train.sh"
    return Job(folder, *command, env=variables(faults, **more), cwd=folder)


def hold_at(job, faults, point):
    faults.arm(point, sig=signal.SIGSTOP)
    job.until(lambda: not any(each.startswith(point) for each in faults.armed()), point)


def the_stopped(job):
    def find():
        return [each for each in job.everyone() if each.status() in ("stopped", "tracing-stop")]

    return wait_for(find, "the held server")[0]


def test_a_script_with_two_trainings_goes_on_in_the_one_whose_driver_died(
    task, tmp_path, run_dir, faults
):
    """The second is a project's, whose legacy trainer pays no heed to `use_v1`."""
    first = shlex.join(overrides(task, steps=1, strategy="fsdp", v1=True))
    second = shlex.join(overrides(task, steps=3, v1=True))
    script = f"""
        set -x
        export PYTHONPATH={ROOT}
        mkdir -p elsewhere && cd elsewhere
        [ -e ../run/model ] || python3 -m verl.trainer.main_ppo {first}
        python3 -m tests.support.verl_project {second} 2>&1 | tee log
        sleep 1; echo done >> ../after
    """
    with launched(tmp_path, faults, script, "snapshots.every=1") as job:
        hold_at(job, faults, "generate-2")
        os.kill(status(run_dir / "trainings/2")["driver_pid"], signal.SIGKILL)
        job.finish()
    assert ("level Actors" in job.stderr, "level Restarts" in job.stderr) == (True, False)
    assert "ProjectsTrainer on FSDP. This is training 2" in job.stderr
    assert "the runner's result" in job.stdout
    assert (tmp_path / "after").read_text() == "done\n"
    assert [len(metrics(each)) for each in (run_dir, run_dir / "trainings/2")] == [1, 3]
    assert incidents(run_dir / "trainings/2", "actor", "cause", "check", "steps_lost") == [
        ("driver", "killed", "identical", 0)
    ]
    assert [each["step"] for each in status(run_dir / "trainings/2")["snapshots"]][-2:] == [2, 3]
    assert (run_dir / "trainings/2/model/model.safetensors").exists()
    assert "level Actors" in cli("status", run_dir).stdout


@starts_plain_ray
def test_with_a_patched_name_gone_it_goes_on_from_verls_checkpoints(
    task, tmp_path, run_dir, faults
):
    """verl alone would wait for the dead agent loop, and would start again from step 1."""
    words = [*overrides(task, steps=7, strategy="fsdp", v1=True), "trainer.save_freq=3"]
    words += ["trainer.resume_mode=disable", "trainer.default_local_dir=saves"]
    script = f"python3 -m verl.trainer.main_ppo {shlex.join(words)} | tee log"
    with launched(tmp_path, faults, script, VERL_USE_EXTERNAL_MODULES=CHANGED) as job:
        hold_at(job, faults, "generate-4")
        next(each for each in job.everyone() if each.name().startswith("ray::AgentLoop")).kill()
        hold_at(job, faults, "generate-4")
        server = the_stopped(job)
        stopping = psutil.Popen([sys.executable, "-m", "raykeep", "stop", run_dir])
        job.until(RunFolder(run_dir).stop.exists, "the request")
        server.resume()
        job.finish(75)
        assert stopping.wait() == 0
    assert "level Checkpoints" in job.stderr
    assert "this verl has no verl.utils.tracking.Tracking.log" in job.stderr
    found = status(run_dir)
    assert (found["state"], found["step"], found["steps_lost"]) == ("stopped", 5, 1)
    assert found["trainings"][0]["checkpoint"] == str(tmp_path / "saves/global_step_5")
    assert incidents(run_dir, "step", "steps_lost") == [(4, 1)]
    assert "agent" in incidents(run_dir, "actor")[0].lower()
    assert [step for step, _ in pushes(faults)] == [0, 1, 2, 3, 4, 3, 4, 5]
    assert pushes(faults)[5] == pushes(faults)[3]


@starts_plain_ray
def test_a_job_that_is_submitted_to_the_scripts_own_cluster_is_supervised_there(
    task, tmp_path, run_dir, faults
):
    words = [each for each in overrides(task, steps=3, v1=True) if "ray_init" not in each]
    uv = f"uv run --offline --no-project --python {sys.executable}"
    words += [f"+ray_kwargs.ray_init.runtime_env.py_executable='{uv}'"]
    (tmp_path / "code").mkdir()
    (tmp_path / "code/README").write_text("The job's working directory.")
    script = f"""
        python3 -m ray.scripts.scripts start --head --node-ip-address=127.0.0.1 --num-cpus=12 \\
            --resources='{{"NPU": 2}}' --object-store-memory=1500000000 --disable-usage-stats
        python3 -m ray.scripts.scripts job submit --address=http://127.0.0.1:8265 --no-wait \\
            --working-dir code -- {uv} python -m verl.trainer.main_ppo {shlex.join(words)}
    """
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with (
        tempfile.TemporaryDirectory(prefix="rk", dir="/tmp") as rays,  # short, for Ray's sockets
        launched(tmp_path, faults, script, RAY_TMPDIR=rays, **token) as job,
    ):
        job.until(lambda: status(run_dir)["step"] >= 1, "a step")
        os.kill(status(run_dir)["driver_pid"], signal.SIGKILL)
        job.finish()
        assert not Path(rays, "ray/ray_current_cluster").exists()
    assert incidents(run_dir, "actor", "check", "steps_lost") == [("driver", "identical", 0)]
    assert (status(run_dir)["state"], len(metrics(run_dir))) == ("finished", 3)


def test_doctor_and_a_drill_leave_the_users_checkpoints_alone(task, tmp_path, faults):
    words = [*overrides(task, steps=3), "trainer.save_freq=1", "trainer.default_local_dir=saves"]
    (tmp_path / "train.sh").write_text(f"python3 -m verl.trainer.main_ppo {shlex.join(words)}")
    options = {"env": variables(faults), "cwd": tmp_path}
    job = run_python(tmp_path, "-m", "raykeep", "doctor", "--", "bash", "train.sh", **options)
    assert "level Actors" in job.stdout
    assert not pushes(faults)
    drill = "-m", "raykeep", "drill", "--faults=1", "--kinds=kill", "--", "bash", "train.sh"
    assert "PASSED" in run_python(tmp_path, *drill, **options).stdout
    assert not (tmp_path / "saves").exists()
