"""The roles as plain objects, on the tiny model."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from raykeep.cli.config import build, locate, read_layers
from raykeep.recipes.grpo.config import GrpoConfig
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.objective import group_advantages
from raykeep.recipes.roles.policy import Policy
from raykeep.recipes.roles.reference import Reference
from raykeep.recipes.roles.rollout import Rollout
from tests.support.tiny_model import tiny_overrides

PROMPTS = ["What is 1 + 2?", "3?"] * 16


@pytest.fixture
def role(tiny_model):
    def role(cls, *overrides, model=tiny_model):
        layers = read_layers(locate("grpo"), [*tiny_overrides(tiny_model), *overrides])
        return cls(build(GrpoConfig, layers), Pretrained.find(str(model)))

    return role


def test_padding_changes_no_log_probability_and_the_mask_ends_with_the_stop(role):
    samples = role(Rollout, "sampling.temperature=2").generate(PROMPTS)
    reference = role(Reference, "sampling.temperature=2")
    logprobs = reference.logprobs(samples)
    assert len(set(samples.texts)) > 8
    torch.testing.assert_close(samples.logprobs, logprobs * samples.completion_mask)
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
    for size, recompute in ((5, True), (32, False)):
        policy = role(
            Policy,
            f"policy.micro_batch={size}",
            "training.updates=1",
            "training.max_grad_norm=0.1",
            f"training.gradient_checkpointing={recompute}",
        )
        passes = []
        policy.model.model.layers[0].input_layernorm.register_forward_hook(
            lambda *_, p=passes: p.append(1)
        )
        assert policy.update(samples, advantages, reference, 1e-3)["grad_norm"] > 0.1
        # One to learn its head. Without recomputation, one for the prompts and one for the rest.
        assert len(passes) == 1 + (2 * 7 if recompute else 2)
        moments = [state["exp_avg"].flatten() for state in policy.optimizer.state.values()]
        gradients.append(torch.cat(moments) * 10)  # Adam's first moment is a tenth of it
    torch.testing.assert_close(*gradients, atol=1e-7, rtol=1e-3)
    assert gradients[0].norm().item() == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("opt", {"ffn_dim": 64, "dropout": 0.5, "attention_dropout": 0.5, "layerdrop": 0.5}),
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}),
    ],
)
def test_gradient_checkpointing_switches_no_dropout_on(role, tiny_model, tmp_path, kind, settings):
    folder = shutil.copytree(tiny_model, tmp_path / kind)
    sizes = {"vocab_size": 13, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings, eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    samples, gradients = role(Rollout).generate(PROMPTS), []
    for recompute in (True, False):
        policy = role(Policy, f"training.gradient_checkpointing={recompute}", model=folder)
        policy._accumulate(samples, torch.linspace(-5, 5, len(PROMPTS)), None, {})
        gradients.append({name: each.grad for name, each in policy.model.named_parameters()})
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("loss_type", "clip_high", "level"),
    [
        ("grpo", None, "token"),
        ("dapo", 0.28, "token"),
        ("dr_grpo", None, "token"),
        ("grpo", 0.1, "sequence"),
        ("dapo", 0.1, "sequence"),
    ],
)
def test_the_loss_and_gradients_are_trls(role, tiny_model, tmp_path, loss_type, clip_high, level):
    import datasets

    trl = pytest.importorskip("trl", minversion="1.0")  # which needs a newer transformers than 4.51

    noise = torch.Generator().manual_seed(0)
    samples = role(Rollout, "sampling.temperature=0.7").generate(PROMPTS)
    mask, width = samples.completion_mask, samples.prompt_width
    old, reference, sampled = (
        samples.logprobs + spread * torch.randn(mask.shape, generator=noise)
        for spread in (0.3, 0.5, 0.6)
    )
    advantages = group_advantages(torch.rand(len(samples), generator=noise), 8)
    keys = f"loss_type={loss_type}", f"clip_high={clip_high or 'null'}", "kl_weight=0.04"
    keys = [f"training.{each}" for each in (*keys, f"importance_sampling_level={level}")]
    policy = role(Policy, "sampling.temperature=0.7", "sampling.max_new_tokens=5", *keys)
    olds = {start: old[start : start + 12] for start in (0, 12, 24)}  # of each micro-batch
    ours = policy._accumulate(replace(samples, logprobs=sampled), advantages, reference, olds)
    assert len(set(mask.sum(dim=1).tolist())) > 1
    assert 0.05 < ours["clipped"] < 0.5

    settings = trl.GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        loss_type=loss_type,
        epsilon_high=clip_high,
        importance_sampling_level=level,
        max_completion_length=5,
        beta=0.04,
        use_bias_correction_kl=False,
        temperature=0.7,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
    )
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    trainer = trl.GRPOTrainer(str(tiny_model), lambda **_: [], settings, train_dataset=rows)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    batch = {
        "prompt_ids": samples.tokens[:, :width],
        "prompt_mask": samples.attention[:, :width].long(),
        "completion_ids": samples.tokens[:, width:],
        "completion_mask": mask.long(),
        "advantages": advantages,
        "num_items_in_batch": mask.sum(),
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
        "sampling_per_token_logps": sampled,
    }
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-6)
    gradients = [
        {n: p.grad for n, p in m.named_parameters()} for m in (policy.model, trainer.model)
    ]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_a_shared_prompt_gives_the_same_gradient_every_time_on_several_threads(role):
    samples = role(Rollout).generate(["What is 1 + 2? " * 30] * 64)
    policy, found = role(Policy, "policy.micro_batch=64", "policy.threads=2"), set()
    for _ in range(5):
        policy.optimizer.zero_grad()
        policy._accumulate(samples, torch.linspace(-1, 1, 64), None, {})
        found.add(b"".join(each.grad.numpy().tobytes() for each in policy.model.parameters()))
    assert len(found) == 1


@pytest.mark.parametrize("scale", [True, False])
def test_the_advantages_are_trls(tiny_model, tmp_path, scale):
    import datasets

    trl = pytest.importorskip("trl", minversion="1.0")
    rewards = torch.rand(8, generator=torch.Generator().manual_seed(0))
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 2}
    settings = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, scale_rewards=scale, **sizes)
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    trainer = trl.GRPOTrainer(str(tiny_model), lambda **_: rewards.tolist(), settings, rows)
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": "3?"}] * 8)
    torch.testing.assert_close(group_advantages(rewards, 4, scale=scale), batch["advantages"])
