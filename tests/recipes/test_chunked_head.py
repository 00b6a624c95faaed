"""Log-probabilities in chunks: the values and gradients of the whole logits, without those."""

import pytest
import ray
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raykeep
from raykeep.cli.recipe import read_config
from raykeep.recipes import Pretrained
from raykeep.recipes.roles import chunked_head
from raykeep.recipes.roles.logprobs import token_logprobs
from raykeep.recipes.roles.rollout import Rollout
from tests.support.chunked import ChunkedPolicy
from tests.support.tiny_model import tiny_overrides

pytestmark = pytest.mark.slow

VOCABULARY, ROWS, WIDTH, CHUNK = 997, 8, 15, 7


class LargestLogits(TorchDispatchMode):
    """Finds the most tokens that any one tensor has logits for, and all that are kept."""

    def __init__(self):
        super().__init__()
        self.made = self.kept = 0

    def tokens_in(self, tensor):
        is_logits = isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (VOCABULARY,)
        return tensor.numel() // VOCABULARY if is_logits and len(tensor) != 32 else 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.made = max([self.made, *map(self.tokens_in, tree_leaves(result))])
        return result

    def keep(self, tensor):
        self.kept += self.tokens_in(tensor)
        return tensor


def model_of(kind, device, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "gpt2":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, initializer_range=0.5, **sizes, **settings
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def in_chunks_and_whole(model, monkeypatch, bf16=False):
    monkeypatch.setattr(chunked_head, "LOGITS_AT_ONCE", CHUNK * VOCABULARY)
    tokens = torch.randint(2, VOCABULARY, (ROWS, WIDTH + 4)).to(model.device)
    inputs, targets = {"input_ids": tokens[:, :-1], "use_cache": False}, tokens[:, -WIDTH:]
    weights = torch.randn(ROWS, WIDTH).to(model.device)

    def whole():
        logprobs = (model(**inputs).logits[:, -WIDTH:].float() / 0.7).log_softmax(-1)
        return logprobs.gather(-1, targets[..., None])[..., 0]

    for compute in (lambda: chunked_head.target_logprobs(model, inputs, targets, 0.7), whole):
        model.zero_grad()
        with LargestLogits() as seen:
            with (
                torch.autograd.graph.saved_tensors_hooks(seen.keep, lambda each: each),
                torch.autocast(model.device.type, torch.bfloat16, enabled=bf16),
            ):
                logprobs = compute()
            (logprobs * weights).mean().backward()
        yield (logprobs, [each.grad for each in model.parameters()]), seen


@pytest.mark.parametrize(
    ("kind", "settings", "bf16"),
    [
        ("llama", {}, False),
        ("qwen2", {"tie_word_embeddings": True}, False),
        ("qwen2", {"tie_word_embeddings": True}, True),
        ("gpt2", {}, False),
        ("gemma2", {"final_logit_softcapping": 3.0}, False),
        ("granite", {"logits_scaling": 8.0}, False),
        ("cohere", {"logit_scale": 0.25}, False),
    ],
)
def test_only_a_chunks_logits_exist_at_a_time(monkeypatch, device, kind, settings, bf16):
    model = model_of(kind, device, **settings)
    (ours, seen), (whole, all_seen) = in_chunks_and_whole(model, monkeypatch, bf16)
    torch.testing.assert_close(
        ours, whole, rtol=0.02 if bf16 else 1e-4, atol=0.02 if bf16 else 1e-5
    )
    assert seen.made == CHUNK
    assert seen.kept <= 1  # the token that the model itself is left
    assert all_seen.kept >= ROWS * WIDTH


def test_a_model_that_changes_its_logits_in_its_own_way_gets_them_whole(monkeypatch):
    model = model_of("llama", "cpu")
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits.clamp(max=5)))
    with pytest.warns(UserWarning, match="LlamaForCausalLM changes its logits"):
        (ours, _), (whole, _) = in_chunks_and_whole(model, monkeypatch)
    torch.testing.assert_close(ours, whole)


@pytest.mark.parametrize("tokens_at_once", [5, 1000])
@pytest.mark.parametrize("bf16", [False, True])
def test_the_first_gradient_after_a_restart_has_the_bits_of_a_later_one(
    monkeypatch, tiny_model, device, bf16, tokens_at_once
):
    config = read_config("grpo", [*tiny_overrides(tiny_model), f"training.bf16={bf16}"])
    samples = Rollout(config, Pretrained.find(str(tiny_model))).generate(["What is 1 + 2?"] * 4)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model).to(device)
    monkeypatch.setattr(chunked_head, "LOGITS_AT_ONCE", tokens_at_once * model.config.vocab_size)

    def gradient():
        total = token_logprobs(model, samples, slice(None), config).sum()
        return torch.autograd.grad(total, list(model.parameters()))

    torch.testing.assert_close(gradient(), gradient(), rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    "more", ["training.loss_type=dapo", "training.gradient_checkpointing=true"]
)
def test_sharded_ranks_in_chunks_have_the_gradient_of_one_whole_pass(
    cluster, tiny_model, run_dir, more
):
    config = read_config("grpo", [*tiny_overrides(tiny_model), more])
    pretrained = Pretrained.find(str(tiny_model))
    samples = Rollout(config, pretrained).generate(["What is 1 + 2?", "3?"] * 12 + ["4?"])
    given = samples, torch.linspace(-2, 2, len(samples))
    with raykeep.start(run_dir):
        lone = ChunkedPolicy.options(name="lone").remote(config, pretrained, 1 << 26)
        ranks = ChunkedPolicy.options(name="ranks").group(2, config, pretrained, 5 * 13)
        for _ in range(2):
            whole, chunked, _ = ray.get(
                [lone.gradient.remote(*given), *ranks.gradient.remote(*given)]
            )
            torch.testing.assert_close(chunked, whole, atol=1e-6, rtol=1e-4)
