import socket
import sys

import psutil
import pytest

from raykeep import RaykeepError
from raykeep.recipes.cure.config import SandboxLimits
from raykeep.recipes.cure.sandbox import ProgramRun, Sandbox
from tests.support.bwrap import needs_bwrap
from tests.support.runs import survivors

GOOD = "import math, sys\nopen('/tmp/x', 'x')\nprint(math.isqrt(int(input())))\nexit()"
# Each has a bound of its own, far above the sandbox's, in case that fails.
GREEDY = {
    "loops": "while True: pass",
    "sleeps": "import time; time.sleep(60)",
    "floods": "for _ in range(64): print('x' * 2**20)",
    "allocates": "kept = [b'x' * 2**20 for _ in range(1024)]",
    "fills its scratch": "for n in range(64): open(f'/tmp/{n}', 'wb').write(b'x' * 2**20)",
    "forks": "import os, time\nfor _ in range(64):\n    os.fork() or (time.sleep(20), os._exit(0))",
}


@needs_bwrap
def test_code_that_takes_too_much_fails_only_its_own_test():
    before = set(psutil.pids())
    jobs = {name: ProgramRun(code, "49\n", 0.3) for name, code in {**GREEDY, "good": GOOD}.items()}
    printed = Sandbox(SandboxLimits(memory_mib=256, parallel=4)).run_all(jobs.values())
    assert {name: printed[job] for name, job in jobs.items() if printed[job] is not None} == {
        "good": "7\n"
    }
    new = [p for p in psutil.process_iter(["cmdline"]) if p.pid not in before]
    left = [p for p in new if any("says that it has" in word for word in p.info["cmdline"] or ())]
    psutil.wait_procs(left, timeout=3)
    assert survivors(left) == []


@needs_bwrap
def test_code_has_no_network_no_secret_and_nowhere_else_to_write(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hush")
    (tmp_path / "key").write_text("hush")
    with socket.create_server(("127.0.0.1", 0)) as server:
        tries = [
            f"import socket; socket.create_connection({server.getsockname()}, 1)",
            "import os; os.environ['HF_TOKEN']",
            f"open('{tmp_path}/key')",
            f"open('{tmp_path}/new', 'w')",
        ]
        jobs = [ProgramRun(code, "", 2) for code in tries]
        assert list(Sandbox(SandboxLimits()).run_all(jobs).values()) == [None] * 4
        unconfined = Sandbox(SandboxLimits(isolate=False)).run_all(jobs)
    assert list(unconfined.values()) == ["", None, "", ""]
    folders = "/", "/usr", "/dev/shm", f"{sys.base_prefix}/lib", "/tmp"
    look = ProgramRun(f"import os; print([f for f in {folders} if os.access(f, os.W_OK)])", "", 2)
    assert Sandbox(SandboxLimits()).run_all([look])[look] == "['/tmp']\n"


def test_without_a_sandbox_it_refuses_unless_told_not_to(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RaykeepError, match=r"not installed.*sandbox\.isolate=false"):
        Sandbox(SandboxLimits())
    job = ProgramRun("print(input())", "a", 1)
    assert Sandbox(SandboxLimits(isolate=False)).run_all([job]) == {job: "a\n"}
