import subprocess
import sys

from raykeep.util import lock

HOLDER = """
import os, pathlib, sys
from raykeep.util import lock
lock.acquire(pathlib.Path(sys.argv[1]), 0)
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""


def test_a_lock_ends_with_its_process_though_a_fork_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert lock.is_held(tmp_path / "lock")
        assert lock.acquire(tmp_path / "lock", timeout=0) is None
        holder.kill()
        holder.wait()
        assert not lock.is_held(tmp_path / "lock")
