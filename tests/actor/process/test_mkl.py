"""MKL has chosen its kernels before a kept method's threads can race to do so."""

import pytest

from tests.support.runs import run_python

# The variable forces the wrong choice that the race makes, unless the choice has been made.
SCRIPT = """
import os, pathlib, sys
import raykeep, torch
from tests.support.local_job import LocalJob

def error():
    os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
    angles = torch.arange(100.0)
    return (angles.cos() - angles.double().cos()).abs().max().item()

class Rotary(raykeep.KeptActor):
    def __init__(self):
        print(error())

if len(sys.argv) > 1:
    LocalJob(pathlib.Path(sys.argv[1]), Rotary).close()
else:
    print(error() if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 0)
"""


@pytest.mark.slow
def test_an_actors_first_cosine_has_full_precision(tmp_path, run_dir):
    if float(run_python(tmp_path, "-c", SCRIPT).stdout) < 1e-6:
        pytest.skip("this build of torch cannot be given the wrong kernel")
    assert float(run_python(tmp_path, "-c", SCRIPT, run_dir).stdout) < 1e-6
