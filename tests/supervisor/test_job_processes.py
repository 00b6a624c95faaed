"""The supervisor's record of a job's processes."""

import os

from raykeep.supervisor.job_processes import JobProcesses


def test_an_exit_is_not_held_against_the_next_process_with_that_id():
    processes = JobProcesses(os.getpid(), trace=False, trace_all=False)
    processes.on_exit(os.getpid(), 9)
    assert [each.code for each in processes.exits] == [-9]
    processes._admit(os.getpid(), None, False)
    assert not processes.exits
