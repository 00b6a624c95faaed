"""Prepares each of the tests' processes.

It spares them their full garbage collections, a fifth of what imports cost. Young objects are
collected as usual, and `gc.collect()` works. It also gives them the test's shortened timeouts.
"""

import atexit
import gc
import os

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)

if shortened := os.environ.get("RAYKEEP_TEST_TIMEOUTS"):
    import importlib.util
    import json

    if importlib.util.find_spec("raykeep"):  # a guarded job's Python may lack it
        from raykeep import timeouts

        timeouts.current = timeouts.Timeouts(**json.loads(shortened))
