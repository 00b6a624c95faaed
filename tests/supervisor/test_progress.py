"""The steps that a guarded job prints."""

from types import SimpleNamespace

import pytest

from raykeep.supervisor.progress import ProgressWatch


@pytest.mark.parametrize(
    ("outputs", "step", "steps"),
    [
        (["max_steps=500\n", "Resuming from checkpoint-40\n"], None, None),
        (["step 7 of 20\n", "step 8\n"], 8, 20),
        ([" 10%|#  | 50/500 [00:10<01:30]\r", "Saving model to out/checkpoint-25\n"], 50, 500),
        (["Loading checkpoint shards: 50%|#| 1/2 [00:01<00:01]\r", "step:3 - kl:0.1\n"], 3, None),
        (["Epoch 0:  10%|#  | 5/50 [00:10<01:30]\r"], 5, None),
        (["iter 49/50\n", "iter 1/50\n", "iter 2/50\n"], 2, None),
    ],
)
def test_a_total_counts_only_if_it_is_the_whole_jobs(outputs, step, steps):
    texts = iter(outputs)
    watch = ProgressWatch(SimpleNamespace(count=0, since=lambda *_: (next(texts), 0)))
    *_, progress = (watch.update() for _ in outputs)
    assert (progress.step, progress.steps, progress.step_at is None) == (step, steps, step is None)
