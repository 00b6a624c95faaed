"""Has a job that the command submits to a Ray cluster run under a supervisor on the head.

That supervisor restarts the job in place, so the job outlives the submitting machine, as it would
without raykeep. A drill and doctor run the job's command here instead, and leave the cluster alone.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import wraps
from typing import Any, NoReturn

from raykeep.store import documents
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Launch, Submission
from raykeep.util.log import ignoring

VARIABLE = "RAYKEEP_SUBMITTED"
_ALERTS = "RAYKEEP_ALERTS"
_SECONDS_TO_SHOW = 30.0  # in which a running job's supervisor is seen in a shared folder
# The warning is in a variable, since Ray prints the entrypoint in the job's log.
_LACKING = {
    "RAYKEEP_IF_LACKING": "raykeep: warning: no Python on the cluster's head can import raykeep, "
    "so this job runs as it was given, and a death ends it"
}


def attach() -> None:
    from ray.dashboard.modules.job.sdk import JobSubmissionClient

    submit_job, connect = JobSubmissionClient.submit_job, JobSubmissionClient.__init__
    launch = Launch.of_this_process()
    assert launch is not None

    @wraps(submit_job)
    def submit(client: Any, *, entrypoint: str, runtime_env: Any = None, **others: Any) -> str:
        environment = dict(runtime_env or {})
        if launch.scratch:
            _run_here(entrypoint, environment)
        name = f"{time.time_ns()}"
        given = {VARIABLE: json.dumps([launch.id, name, launch.flags])} | _LACKING
        given |= {_ALERTS: os.environ[_ALERTS]} if _ALERTS in os.environ else {}
        environment["env_vars"] = {**(environment.get("env_vars") or {}), **given}
        command = supervised(entrypoint)
        job_id = submit_job(client, entrypoint=command, runtime_env=environment, **others)
        with ignoring(OSError):
            documents.write(launch.own_files.submission, Submission(job_id, name))
        _await_its_supervisor(client, job_id, RunFolder(launch.files.jobs / name))
        return job_id

    def leave_unconnected(client: Any, *args: Any, **kwargs: Any) -> None:
        client._address = "this machine"

    JobSubmissionClient.submit_job = submit  # type: ignore[method-assign,assignment]
    JobSubmissionClient.__init__ = leave_unconnected if launch.scratch else connect  # type: ignore[method-assign,assignment]


def supervised(entrypoint: str) -> str:
    """Return a shell command that runs it under a supervisor, with a Python that has raykeep."""
    return (
        f"set -- {shlex.quote(entrypoint)}; for python in python3 {shlex.quote(sys.executable)}; "
        'do "$python" -c "import raykeep" 2>/dev/null && '
        'exec "$python" -m raykeep.cli.launch "$1"; done; '
        'echo "$RAYKEEP_IF_LACKING" >&2; exec /bin/sh -c "$1"'
    )


def _await_its_supervisor(client: Any, job_id: str, folder: RunFolder) -> None:
    """Wait until `status` and `stop` can reach the job, or say that they cannot."""
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not folder.supervision.exists():
        status = client.get_job_status(job_id)
        if status == "PENDING":
            deadline = time.monotonic() + _SECONDS_TO_SHOW
        elif (status.is_terminal() or time.monotonic() > deadline) and not folder.path.exists():
            print(
                f"raykeep: warning: job {job_id} is not seen in the run folder. Either the "
                "head lacks raykeep, as the job's log would say, or it does not share that folder: "
                "then use `raykeep status` and `raykeep stop` on the head",
                file=sys.stderr,
            )
            return
        elif status.is_terminal():
            return
        time.sleep(0.2)


def _run_here(entrypoint: str, environment: Mapping[str, Any]) -> NoReturn:
    folder = environment.get("working_dir")
    variables = os.environ | (environment.get("env_vars") or {})
    if folder := os.path.abspath(folder) if folder and os.path.isdir(folder) else None:
        paths = filter(None, [folder, variables.get("PYTHONPATH")])
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    variables.pop("RAY_ADDRESS", None)
    sys.exit(subprocess.call(entrypoint, shell=True, cwd=folder, env=variables))
