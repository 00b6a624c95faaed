import pytest

from raykeep.fast_tier import client
from tests.support.local_job import LocalJob


@pytest.fixture
def job_of(run_dir):
    """Starts a launch of a job in this process, in place of the one before."""
    jobs = []

    def job_of(cls, *args, **options):
        while jobs:
            jobs.pop().close()
        jobs.append(job := LocalJob(run_dir, cls, *args, **options))
        job.step = job.begin()
        return job

    yield job_of
    jobs[0].close()
    client.end(jobs[0].folder)
