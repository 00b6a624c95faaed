"""Spares each of the tests' processes its full garbage collections, a fifth of what imports cost.

Young objects are collected as usual, and `gc.collect()` works.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
