import math

import pytest
import torch

from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.roles.objective import group_advantages, objective
from raykeep.recipes.tasks.sampler import PromptSampler

BOUNDS = {"clip": 0.2, "importance_cap": 2.0}


def test_advantages_are_relative_to_their_own_group():
    found = group_advantages(torch.tensor([0.0, 1, 2, 5, 5, 5, 10, 10, 13]), group_size=3)
    third = 1 / math.sqrt(3)
    assert found.tolist() == pytest.approx([-1, 0, 1, 0, 0, 0, -third, -third, 2 * third], abs=1e-3)


def test_an_unknown_reward_has_no_advantage_and_changes_no_other():
    found = group_advantages(torch.tensor([0, math.nan, 1, 2] + [math.nan] * 3 + [5]), 4)
    assert found.tolist() == pytest.approx([-1, 0, 0, 1, 0, 0, 0, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2.0, -2.2, -2.2),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (1.5, -2.0, 3.0, 3.0),
    ],
)
def test_the_clip_stops_only_a_step_that_has_gone_far_enough(ratio, advantage, loss, gradient):
    new = torch.tensor([[math.log(ratio) - 1]], requires_grad=True)
    old, mask = torch.tensor([[-1.0]]), torch.tensor([[True]])
    terms = objective(new, old, old, old, torch.tensor([advantage]), mask, kl_weight=0, **BOUNDS)
    terms.loss.backward()
    assert (terms.loss.item(), new.grad.item()) == pytest.approx((loss, gradient))
    assert terms.clipped.item() == (gradient == 0)


def test_the_kl_term_is_k3_and_padding_counts_for_nothing():
    new = torch.tensor([[math.log(0.2), math.log(0.5), -1000]], requires_grad=True)
    reference = torch.tensor([[math.log(0.4), math.log(0.5), 0]])
    mask, old = torch.tensor([[True, True, False]]), new.detach()
    terms = objective(new, old, reference, old, torch.zeros(1), mask, kl_weight=0.1, **BOUNDS)
    terms.loss.backward()
    assert terms.kl.item() == pytest.approx((2 - math.log(2) - 1) / 2)
    assert new.grad[0].tolist() == pytest.approx([0.1 * (1 - 2) / 2, 0, 0])


@pytest.mark.parametrize(
    ("completion", "finished", "reward"),
    [("3 + 4 = 7.", True, 1), ("It is 7 and", False, 0.5), ("7 or 8", True, 0), ("-7", True, 0)],
)
def test_the_reward_wants_the_right_last_number_and_an_end(completion, finished, reward):
    assert arithmetic.reward(7, completion, finished) == reward


def test_held_out_sums_are_trained_on_in_neither_order():
    train, held_out = arithmetic.split(9, 32, seed=0)
    digits = [{"".join(sorted(each.prompt)) for each in part} for part in (train, held_out)]
    assert len(held_out) == 32
    assert not digits[0] & digits[1]


def test_a_deck_deals_every_problem_once_a_round_and_resumes():
    sampler, resumed = PromptSampler(list(range(5)), 0), PromptSampler(list(range(5)), 0)
    dealt = sampler.next_batch(3) + sampler.next_batch(7)
    assert sorted(dealt[:5]) == sorted(dealt[5:]) == list(range(5))
    resumed.load_state_dict(sampler.state_dict())
    assert resumed.next_batch(4) == sampler.next_batch(4)
