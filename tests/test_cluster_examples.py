"""The examples for Slurm and KubeRay."""

import os
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.version import Version

from tests.support.faults import wait_for
from tests.support.grpo import GRPO, weights
from tests.support.runs import BARE_RAY, ROOT, metrics, run_python, status
from tests.support.slurm import PATH, Slurm
from tests.support.tiny_model import tiny_overrides

# So slow before the requeue that the time limit comes first.
REWARD = """
import os, time

def brevity(completions, **_):
    time.sleep(3 * ("SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ))
    return [1 / (1 + len(each)) for each in completions]
"""


@pytest.mark.clusters
@pytest.mark.timeout(900)
def test_on_slurm_a_run_stops_at_the_warning_is_requeued_and_resumes(tmp_path, run_dir, tiny_model):
    (tmp_path / "reward.py").write_text(REWARD)
    overrides = [*tiny_overrides(tiny_model), "steps=60", "policy.ranks=2"]
    overrides += [f"reward.functions=[{tmp_path}/reward.py:brevity]"]
    run_python(tmp_path, *GRPO, f"run_dir={tmp_path}/calm", *overrides, env=BARE_RAY)

    with Slurm() as slurm:
        small = "--num-gpus=0 --object-store-memory=100000000 --dashboard-agent-listen-port=0"
        env = {
            "PATH": f"{Path(sys.executable).parent}:{PATH}",
            "RAY_START_OPTIONS": small,
            "RAY_TMPDIR": str(slurm.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            **BARE_RAY,
        }
        log = tmp_path / "slurm.out"
        # Slurm may warn up to a minute early.
        options = "--time=5", "--signal=B:USR1@130", "--cpus-per-task=2", f"--output={log}"
        script = "examples/slurm/train.sbatch", run_dir, "grpo", *overrides
        job = slurm.run("sbatch", "--parsable", *options, *script, env=env, cwd=ROOT)
        assert job.isdigit(), job
        wait_for(lambda: not slurm.run("squeue", "-h"), "the job's end", timeout=700)
        account = slurm.run("scontrol", "show", "job", job)
        assert "JobState=COMPLETED" in account, log.read_text()
        assert "Restarts=1" in account, log.read_text()
        wait_for(lambda: not slurm.processes_of_jobs(), "the end of its Ray", timeout=30)
    now = status(run_dir)
    assert (now["state"], now["launch"], now["incidents"]) == ("finished", 2, [])
    assert [each["name"] for each in now["signals"]] == ["SIGUSR1"]
    assert "check of the resume: identical; no step lost" in log.read_text()
    assert (metrics(run_dir), weights(run_dir)) == (
        metrics(tmp_path / "calm"),
        weights(tmp_path / "calm"),
    )


CLAIM, RAY_JOB = yaml.safe_load_all((ROOT / "examples/kuberay/rayjob.yaml").read_text())


def test_each_pod_of_the_ray_job_has_the_run_folder_at_one_path():
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (volume,) = (each for each in pod["volumes"] if "persistentVolumeClaim" in each)
        assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
        mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
        assert f" run_dir={mounts[volume['name']]}/" in RAY_JOB["spec"]["entrypoint"]


def test_the_ray_job_has_kuberay_supply_the_token_that_ray_wants():
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert Version(cluster["rayVersion"]) >= Version("2.52")  # or KubeRay refuses that option
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        # KubeRay leaves a variable that the manifest sets.
        assert not [each for each in container["env"] if each["name"].startswith("RAY_AUTH")]


def closed(schema):
    """Refuses unknown fields, as `kubectl apply` does."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


@pytest.mark.clusters
@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_the_ray_job_fits_kuberays_schema():
    definition = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1")
    schema = closed(version["schema"]["openAPIV3Schema"])
    jsonschema.validate(RAY_JOB, schema)
    of_cluster = schema["properties"]["spec"]["properties"]["rayClusterSpec"]["properties"]
    assert "token" in of_cluster["authOptions"]["properties"]["mode"]["enum"]
    with pytest.raises(jsonschema.ValidationError, match="backofLimit"):
        jsonschema.validate(RAY_JOB | {"spec": RAY_JOB["spec"] | {"backofLimit": 1}}, schema)
