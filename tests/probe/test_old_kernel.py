"""Deaths are named where only a zombie shows its wait status."""

import json

import pytest

from tests.support import old_kernel
from tests.support.nodes import Nodes
from tests.support.runs import BARE_RAY, incidents, run_python

pytestmark = pytest.mark.clusters

# How it dies, and the cause.
ENDS = {
    "os.kill(os.getpid(), signal.SIGKILL)": "killed",
    "os._exit(3)": "exit",
    "ctypes.CDLL(None)._exit(0)": "exit",
    "subprocess.run(['kill', '-9', str(os.getpid())])": "killed",
    "os._exit(137)": "exit",
}
SCRIPT = """
import ctypes, json, os, pathlib, signal, subprocess, sys, time
import ray, raykeep
from raykeep._ray import parent

run_dir, ends, options = pathlib.Path(sys.argv[1]), *map(json.loads, sys.argv[2:])

class Mortal(raykeep.KeptActor):
    @raykeep.readonly
    def end(self, how, once):
        assert parent.is_needed()
        if not once.exists():
            once.touch()
            exec(how, {name: sys.modules[name] for name in ("os", "signal", "ctypes", "subprocess")})
            time.sleep(60)

    def surroundings(self):
        import gc
        return os.environ["PYTHONPATH"], os.environ.get("GIVEN"), gc.get_threshold()[2]

with raykeep.start(run_dir) as run:
    actor = Mortal.options(**options).remote()
    for step in run.steps(len(ends)):
        ray.get(actor.end.remote(ends[step], run_dir.with_name(f"died-{step}")))
    print(json.dumps(ray.get(actor.surroundings.remote())))
"""


def die(tmp_path, run_dir, count, options, env, prefix=(), script=SCRIPT):
    ends = [*ENDS] * 5
    python, *words = *prefix, old_kernel.PREFIX[0]
    words += "-c", script, run_dir, json.dumps(ends[:count]), json.dumps(options)
    job = run_python(tmp_path, *words, python=python, env=env)
    assert incidents(run_dir, "cause") == [ENDS[each] for each in ends[:count]]
    return json.loads(job.stdout.splitlines()[-1])


@pytest.mark.timeout(600)
def test_every_kill_and_exit_is_named_on_a_cluster_from_ray_start(tmp_path, run_dir):
    options = {"resources": {"old": 1}, "runtime_env": {"env_vars": {"GIVEN": "kept"}}}
    with Nodes() as nodes:
        nodes.add(old_kernel.PREFIX, old=1)  # the driver's own kernel is as it is
        path, given, threshold = die(tmp_path, run_dir, 25, options, nodes.env)
    # The user's environment is as without raykeep, and the tests' own sitecustomize has run.
    assert (path, given, threshold) == (BARE_RAY["PYTHONPATH"], "kept", 1000)


def test_a_jobs_working_dir_and_path_reach_a_worker_that_has_a_parent(tmp_path, run_dir):
    for folder in ("uploaded", "extra"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"in_{folder}.py").touch()
    runtime_env = {
        "working_dir": str(tmp_path / "uploaded"),
        "env_vars": {"PYTHONPATH": f"{tmp_path / 'extra'}:{BARE_RAY['PYTHONPATH']}"},
    }
    script = SCRIPT.replace("import gc", "import gc, in_extra, in_uploaded").replace(
        "with raykeep.start", f"ray.init(runtime_env={runtime_env})\nwith raykeep.start"
    )
    with Nodes() as nodes:
        nodes.add(old_kernel.PREFIX, old=1)
        path, *_ = die(tmp_path, run_dir, 5, {"resources": {"old": 1}}, nodes.env, script=script)
    uploaded, given, *_ = path.split(":")
    assert "working_dir_files" in uploaded
    assert given == str(tmp_path / "extra")


@pytest.mark.parametrize("options", [{}, {"runtime_env": {"env_vars": {"GIVEN": "not forked"}}}])
def test_every_kill_and_exit_is_named_on_the_embedded_cluster(tmp_path, run_dir, options):
    die(tmp_path, run_dir, 10, options, BARE_RAY, old_kernel.PREFIX)
