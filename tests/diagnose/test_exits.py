import errno
import signal

import pytest

from raykeep.diagnose.errors import cause_of_exception
from raykeep.diagnose.exits import Evidence, diagnose

STOCK = (
    "Worker unexpectedly exits with a connection error code 2. End of file. Some common causes "
    "include: (1) the process was killed by the OOM killer due to high memory usage"
)


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        (Evidence(), "unknown"),
        (Evidence("SYSTEM_ERROR", STOCK), "unknown"),
        (Evidence("SYSTEM_ERROR", STOCK, recorded_signal="SIGTERM"), "terminated"),
        (Evidence("SYSTEM_ERROR", STOCK, wait_status=signal.SIGKILL), "killed"),
        (Evidence("SYSTEM_ERROR", STOCK, wait_status=signal.SIGSEGV | 0x80), "crash"),
        (Evidence("SYSTEM_ERROR", STOCK, wait_status=signal.SIGUSR1), "unknown"),
        (Evidence("SYSTEM_ERROR", STOCK, wait_status=3 << 8), "exit"),
        (Evidence("NODE_OUT_OF_MEMORY", "", wait_status=signal.SIGKILL), "ray_oom"),
        (Evidence(wait_status=1 << 8, error="no space", error_cause="disk_full"), "disk_full"),
    ],
)
def test_the_cause_follows_the_evidence_and_not_rays_stock_text(evidence, cause):
    verdict = diagnose(evidence)
    assert verdict.cause == cause
    assert verdict.summary
    assert "OOM killer" not in " ".join(verdict.evidence)


def test_an_errors_cause_is_found_down_its_chain():
    wrapper = RuntimeError("cannot save")
    assert cause_of_exception(wrapper) == "exception"
    wrapper.__cause__ = OSError(errno.ENOSPC, "full")
    assert cause_of_exception(wrapper) == "disk_full"
