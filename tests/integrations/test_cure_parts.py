"""The pieces of the integration for CURE that need no Ray."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from raykeep.integrations.cure import figures, parts
from tests.support.runs import run_python


class Policy:
    def __init__(self):
        self.seen = []

    def ppo_train(self, samples):
        for _ in range(2):
            for sample in DataLoader(samples):
                self.training_step(sample)

    def training_step(self, sample):
        self.seen.append((sample.item(), torch.rand(()).item()))


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_a_pass_in_parts_has_the_samples_and_the_random_numbers_of_a_whole_one(size):
    whole, split, part = Policy(), Policy(), range(size)
    torch.manual_seed(0)
    whole.ppo_train([1, 2, 3])
    after = torch.get_rng_state()
    torch.manual_seed(0)
    while not parts.train(split, part, [1, 2, 3]):
        part = range(part.stop, part.stop + size)
    assert split.seen == whole.seen
    assert torch.equal(torch.get_rng_state(), after)


def test_the_accuracies_are_those_of_the_last_execution_before_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("results").mkdir()
    block = "code response length: 5.5\ncode acc: {}, p_01: 1e-05\nBoN setting (4, 16):\nacc: 1\n"
    Path("results/results-rl-a.txt").write_text(block.format(0.25) + block.format(0.5))
    (data := Path("data.json")).touch()
    expected = {"code_response_length": 5.5, "code_acc": 0.5, "p_01": 1e-5, "bon_4x16/acc": 1}
    assert figures.of_the_execution(data) == expected
    os.utime(data, (0, 0))
    assert figures.of_the_execution(data) == {}


def launch(folder, files, code=0):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    words = "-m", "raykeep", "launch", "--dir", "run", "--", sys.executable, "run.py"
    return run_python(folder, *words, cwd=folder, code=code)


PROGRAM = {
    "train_utils/base_exp.py": "class BasePPOExp:\n async def run(self): print('trains')",
    "train_utils/rl/trainer.py": "class RayPPOTrainer: pass",
    "run.py": "import asyncio, train_utils.rl.trainer, train_utils.base_exp as own\n"
    "print(hasattr(own.BasePPOExp.run, '__wrapped__'))\nasyncio.run(own.BasePPOExp().run())",
}


@pytest.mark.long
def test_another_program_with_these_modules_is_left_alone(tmp_path):
    assert launch(tmp_path, PROGRAM).stdout == "False\ntrains\n"


@pytest.mark.long
def test_a_cure_that_lacks_a_name_runs_at_the_level_below(tmp_path):
    job = launch(tmp_path, PROGRAM | {"train_utils/rl/actors.py": "class PPORayActorGroup: pass"})
    assert job.stdout == "True\ntrains\n"
    assert "level Restarts" in job.stderr
    assert "train_utils.rl.trainer.RayPPOTrainer.make_experience" in job.stderr


OUTER_LOOP = """
import os
from pathlib import Path
from optimization import optimization_config
start_from_scratch = True
print("empties the results")
from raykeep.launch.series import Series
series = Series("CURE", "")
series.begin({}, {}, Path("optimized"))
series.publish()
os.kill(os.getpid(), 9)
"""


@pytest.mark.long
def test_cures_own_outer_loop_does_not_begin_again_over_a_trained_model(tmp_path):
    files = {
        f"optimization/{name}.py": "" for name in ("optimization_config", "train_utils/rl/trainer")
    }
    job = launch(tmp_path, files | {"run.py": OUTER_LOOP}, code=1)
    assert job.stdout == "empties the results\n"
    assert "run.py would begin at iteration 0 again" in job.stderr
