"""Whether more or less of a metric is better: known from its name, or asked for."""

import pytest

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.options import direction
from tests.support.runs import status
from tests.support.steered import train

LESS = "loss", "eval/loss", "Loss/val", "actor/pg_loss", "perplexity", "val_ppl", "reward_loss"
MORE = "reward", "held_out", "reward/math", "critic/score/mean", "val-core/gsm8k/acc/mean@1"
UNKNOWN = "kl", "wer", "error_rate", "loss_scale", "lossless", "neg_loss", "reward_std"
UNKNOWN += "toxicity_score", "reward/length_penalty", "reward_errors"


def test_a_name_that_is_certain_gives_the_direction():
    assert [direction(each, "auto") for each in LESS + MORE] == [-1] * len(LESS) + [1] * len(MORE)
    assert (direction("loss", "max"), direction("reward", "min")) == (1, -1)


@pytest.mark.parametrize("metric", UNKNOWN)
def test_any_other_needs_a_mode(metric):
    with pytest.raises(RaykeepError, match=r"Set snapshots\.mode to max or min"):
        Snapshots(best=metric)
    with pytest.raises(RaykeepError, match=r"Set divergence\.mode to max or min"):
        Divergence(collapse=metric)
    assert direction(metric, Snapshots(best=metric, mode="min").mode) == -1


def test_a_best_that_was_chosen_the_wrong_way_is_reported_and_replaced(cluster, run_dir):
    def log(run, step):
        run.log(perplexity=[9.0, 3.0, 5.0, 4.0, 6.0, 7.0][step])

    def best_after(steps, mode):
        train(run_dir, steps, each_step=log, snapshots=Snapshots(best="perplexity", mode=mode))
        return [each["step"] for each in status(run_dir)["snapshots"] if "best" in each["names"]]

    assert best_after(2, "max") == [1]  # as `auto` once chose
    assert best_after(6, "auto") == [4]
    (warning,) = status(run_dir)["warnings"]
    assert "has the worst perplexity so far, 9; the best was 3, at step 2" in warning["text"]
