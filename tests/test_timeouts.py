"""The tests shorten the timeouts from their side, and the product has no variable for it."""

import raykeep.timeouts
from tests.support.runs import run_python

SAYS = "from raykeep.timeouts import current; print(current.still, current.dear)"


def test_shortened_timeouts_reach_this_process_and_its_children(tmp_path, timeouts, no_copies):
    timeouts(still=1.5)
    assert raykeep.timeouts.current == raykeep.timeouts.Timeouts(still=1.5, dear=1e9)
    assert run_python(tmp_path, "-c", SAYS).stdout.split() == ["1.5", "1000000000.0"]


def test_the_product_alone_keeps_its_defaults(tmp_path, no_copies):
    job = run_python(tmp_path, "-c", SAYS, env={"PYTHONPATH": ""})
    assert float(job.stdout.split()[1]) == raykeep.timeouts.DEFAULT.dear
