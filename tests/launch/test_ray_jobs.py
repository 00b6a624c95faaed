"""`ray job submit --no-wait` under launch, with a shell in the place of a cluster."""

import json
import sys

from tests.support.faults import wait_for
from tests.support.runs import Job, cli, status

SUBMIT = """
import json, sys
from pathlib import Path
from ray.job_submission import JobStatus, JobSubmissionClient

def submit_job(_, *, entrypoint, runtime_env):
    Path("entrypoint").write_text(entrypoint)
    Path("variables.new").write_text(json.dumps(runtime_env["env_vars"]))
    Path("variables.new").rename("variables")
    return "job-1"

JobSubmissionClient.submit_job = submit_job
JobSubmissionClient.get_job_status = lambda *_: JobStatus.PENDING
from raykeep.launch import ray_jobs
ray_jobs.attach()
client = object.__new__(JobSubmissionClient)
client.submit_job(entrypoint=sys.argv[1], runtime_env={"env_vars": {"WORD": "it's"}})
"""
ENTRYPOINT = 'echo "$WORD" >> starts; [ "$(wc -l < starts)" = 2 ] || kill -9 $$; exec sleep 100'


def test_a_job_that_outlasts_its_command_is_restarted_and_stopped_on_the_head(tmp_path, run_dir):
    command = "-m", "raykeep", "launch", "--dir=run", "--", sys.executable, "-c", SUBMIT, ENTRYPOINT
    with Job(tmp_path, *command, cwd=tmp_path) as job:
        job.until((tmp_path / "variables").exists, "the submission")
        variables = json.loads((tmp_path / "variables").read_text())
        words = ["/bin/sh", "-c", (tmp_path / "entrypoint").read_text()]
        (head := tmp_path / "head").mkdir()
        with Job(head, *words[1:], python=words[0], cwd=head, env=variables) as on_the_head:
            assert "job job-1 goes on" in job.finish().stderr
            starts = head / "starts"
            wait_for(lambda: starts.exists() and starts.read_text() == "it's\nit's\n", "a restart")
            assert status(run_dir)["state"] == "running"
            assert (
                "in use by a job on a Ray" in cli("launch", "--dir", run_dir, "--", "true").stderr
            )
            assert "stopped" in cli("stop", run_dir).stdout
            on_the_head.finish(75)
    assert [each["cause"] for each in status(run_dir)["incidents"]] == ["killed"]
