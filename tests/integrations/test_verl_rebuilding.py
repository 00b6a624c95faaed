"""A model that is built with zeros for its weights is otherwise the one in its files."""

import pytest
import torch
import transformers

from raykeep.integrations.verl.rebuilding import zeros_for_weights
from tests.support.states import assert_same


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_only_the_weights_are_left_unread(tmp_path, is_tied):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9, num_hidden_layers=1, tie_word_embeddings=is_tied, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    with zeros_for_weights(is_tied=is_tied):
        blank = load()
    real = load()
    read = [name for name, each in blank.named_parameters() if each.any()]
    assert read == ["model.embed_tokens.weight", "model.norm.weight"] * is_tied
    assert_same(dict(blank.named_buffers()), dict(real.named_buffers()))
    assert blank.config.to_dict() == real.config.to_dict()
    blank.load_state_dict(real.state_dict())
    assert_same(dict(blank.named_parameters()), dict(real.named_parameters()))
