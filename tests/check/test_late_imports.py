"""An actor whose call is the first in its process to import torch."""

import pytest

from tests.support.runs import run_python

SCRIPT = """
import pathlib, sys, raykeep
from tests.support.local_job import LocalJob

class Late(raykeep.KeptActor):
    def work(self):
        import torch
        if sys.argv[2] == "hooked":
            torch.nn.modules.module.register_module_forward_hook(print)

with LocalJob(pathlib.Path(sys.argv[1]), Late) as job:
    job.begin()
    assert "torch" not in sys.modules
    job.call("work")
    try:
        job.commit(0)
        print("finished")
    except raykeep.RaykeepError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "said"),
    [("plain", "finished"), ("hooked", "torch:_global_forward_hooks has changed")],
)
def test_only_a_table_of_hooks_that_it_has_filled_is_refused(tmp_path, run_dir, variant, said):
    assert run_python(tmp_path, "-c", SCRIPT, run_dir, variant).stdout.startswith(said)
