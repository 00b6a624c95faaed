"""An error from another process has its own cause, however long its traceback."""

import errno

import pytest
from ray.exceptions import RayTaskError

from raykeep.diagnose.errors import cause_of_exception


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "disk_full"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), "gpu_oom"),
        (ValueError("no such key"), "exception"),
    ],
)
def test_a_long_traceback_does_not_hide_the_cause(error, cause):
    frames = '  File "trainer.py", line 1, in train\n' * 100
    remote = RayTaskError("train", f"{frames}{error!r}", error, "worker", pid=1, ip="127.0.0.1")
    assert cause_of_exception(remote.as_instanceof_cause()) == cause


def test_a_remote_cause_that_is_raised_again_is_named():
    remote = RayTaskError("train", "", ValueError("no such key"), "worker", pid=1, ip="127.0.0.1")

    def unwrap():
        try:
            raise remote.as_instanceof_cause()
        except RayTaskError as error:
            raise error.cause from error

    with pytest.raises(ValueError, match="no such key") as raised:
        unwrap()
    assert cause_of_exception(raised.value) == "exception"
