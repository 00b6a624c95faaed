"""The roles as plain objects, on the tiny model."""

import pytest
import torch

from raykeep.job.config import build, locate, read_layers
from raykeep.recipes.grpo.config import Config
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.roles import Policy, Reference, Rollout
from tests.support.tiny_model import tiny_overrides

PROMPTS = ["What is 1 + 2?", "3?"] * 16


@pytest.fixture
def role(tiny_model):
    def role(cls, *overrides):
        layers = read_layers(locate("grpo"), [*tiny_overrides(tiny_model), *overrides])
        return cls(build(Config, layers), Pretrained.find(str(tiny_model)))

    return role


def test_padding_changes_no_log_probability_and_the_mask_ends_with_the_stop(role):
    samples = role(Rollout, "sampling.temperature=2").generate(PROMPTS)
    reference = role(Reference, "sampling.temperature=2")
    logprobs = reference.logprobs(samples)
    assert len(set(samples.texts)) > 8
    assert set(samples.finished) == {True, False}
    for row, mask in enumerate(samples.completion_mask):
        tokens = samples.tokens[row][samples.attention[row]]
        completion = tokens[-mask.sum() :]
        assert (completion == 0).tolist() == [False] * (len(completion) - 1) + [
            samples.finished[row]
        ]
        alone = (reference.model(tokens[None]).logits[0, :-1] / 2).log_softmax(-1)
        expected = alone[-len(completion) :].gather(1, completion[:, None])[:, 0]
        torch.testing.assert_close(logprobs[row][mask], expected, atol=1e-5, rtol=0)


def test_micro_batches_add_up_to_the_whole_batch_and_the_norm_is_clipped(role):
    samples = role(Rollout).generate(PROMPTS)
    reference = role(Reference).logprobs(samples)
    advantages = torch.linspace(-5, 5, len(PROMPTS))
    gradients = []
    for size in (5, 32):
        policy = role(
            Policy, f"policy.micro_batch={size}", "training.updates=1", "training.max_grad_norm=0.1"
        )
        assert policy.train(samples, advantages, reference)["grad_norm"] > 0.1
        moments = [state["exp_avg"].flatten() for state in policy.optimizer.state.values()]
        gradients.append(torch.cat(moments) * 10)  # Adam's first moment is a tenth of it
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-3)
    assert gradients[0].norm().item() == pytest.approx(0.1, rel=1e-3)
