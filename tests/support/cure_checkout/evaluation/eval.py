"""Reports which weights it was given."""

import sys

sys.path.insert(0, "../optimization")
from stages import hash_of_weights, report

report("eval", hash_of_weights(), "evaluate")
