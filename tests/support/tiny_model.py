"""A random two-layer transformer that knows the words of the arithmetic task."""

import tokenizers
import torch
import transformers

SUMS = ["What", "is", "+", "?", *map(str, range(7))]
# At this size a second thread adds half to the CPU time, and saves none.
ONE_THREAD = [f"{role}.threads=1" for role in ("policy", "reference", "rollout")]
# For the tiny coder.
TASK = {
    "question": "Double it.",
    "test_time_limit": 1,
    "example_input": ["1\n"],
    "example_output": ["2\n"],
    "test_input": ["2\n", "3\n"],
    "test_output": ["4\n", "6\n"],
}


def write_tiny_coder(folder):
    """Each of its words is a whole program, or a whole unit test."""
    programs = [f"print(int(input()) {rest})" for rest in ("* 2", "* 2 + 0", "** 2", "+ 3")]
    tests = [f"{a}\nOutput:\n{b}" for a, b in ((5, 10), (2, 4), (3, 9))]
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return write_tiny_model(folder, programs + tests, template=template)


def write_tiny_model(folder, words=SUMS, heads=2, template=None, experts=0):
    """With `experts` it is a Mixtral, whose files transformers converts as it loads them."""
    words = ["<end>", "<unk>", *words]
    vocabulary = tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unk>", chat_template=template
    ).save_pretrained(folder)
    kind = "Mixtral" if experts else "Llama"
    mixture = {"num_local_experts": experts, "num_key_value_heads": heads} if experts else {}
    config = getattr(transformers, f"{kind}Config")(
        **mixture,
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=heads,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=1)  # which the recipe must ignore
    model.save_pretrained(folder)
    return folder


def tiny_overrides(model):
    return [
        f"model={model}",
        "task.largest=3",
        "task.held_out=4",
        "sampling.max_new_tokens=3",
        "sampling.prompts=4",
        "training.learning_rate=3e-3",
        "training.updates=2",
        "policy.micro_batch=12",
        "rollout.micro_batch=20",
        *ONE_THREAD,
    ]
