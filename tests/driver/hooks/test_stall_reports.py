"""What the end of a hung launch says of where everything waits."""

import subprocess
import sys

import pytest

from raykeep.driver.hooks.stall_reports import Snapshot, report_of
from raykeep.probe import stacks
from raykeep.rules.stalls import Stall
from raykeep.store.nodes import PlainWorker

WORKER = "import time\ndef score():\n    print(flush=True); time.sleep(100)\nscore()"


def test_a_plain_workers_function_is_named(tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            if not stacks.from_outside(process.pid):
                pytest.skip("py-spy may not trace here")
            seen = Snapshot([], [PlainWorker(process.pid, "Judge.score", 100.0)])
            driver = "Thread MainThread\n    poll (/home/me/train.py:9)"
            evidence, text = report_of(Stall(120, ["no progress"]), seen, driver)
        finally:
            process.kill()
    assert evidence == [
        "no progress",
        "the driver is in poll (/home/me/train.py:9)",
        f"the plain worker Judge.score is in score ({script}:3)",
    ]
    assert "the plain worker Judge.score:\nThread" in text
