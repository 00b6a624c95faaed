"""The embedded cluster's worker: Ray's own, but with the signals that its raylet has blocked.

What a worker starts, such as a process pool, must be able to be terminated. This is run by its
path, and imports nothing of raykeep.
"""

import importlib.util
import os
import runpy
import signal
import sys

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGINT])  # as Ray has it
    spec = importlib.util.find_spec("ray")
    assert spec is not None
    assert spec.origin is not None
    workers = os.path.join(os.path.dirname(spec.origin), "_private", "workers")
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = workers
    runpy.run_path(os.path.join(workers, "default_worker.py"), run_name="__main__")
