import os
import signal
import subprocess
import sys
import time

WAITS = """
import os, pathlib, sys
from raykeep.store.folder import RunFolder
from raykeep.supervisor.stop_requests import StopRequests

requests = StopRequests(RunFolder(pathlib.Path(sys.argv[1])), 25, os.pipe()[0], print)
print(flush=True)
requests.wait(0.5)
print(requests.stop, requests.count)
"""


def test_a_supervisor_that_is_suspended_in_its_wait_goes_on(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WAITS, tmp_path], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(0.1)
        os.kill(child.pid, signal.SIGSTOP)
        time.sleep(0.6)
        os.kill(child.pid, signal.SIGCONT)
        assert child.stdout.read() == b"None 0\n"
