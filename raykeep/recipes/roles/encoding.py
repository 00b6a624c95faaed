"""Turns a prompt into the text and the tokens that the model sees."""

from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.tasks.problems import Prompt


class PromptEncoder:
    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        self.tokenizer = pretrained.tokenizer()
        self._system, self._wraps_text = config.task.system, config.data.chat
        new, context = config.sampling.max_new_tokens, pretrained.context()
        if context is not None and new >= context:
            raise RaykeepError(
                f"sampling.max_new_tokens must be below the model's context of {context} tokens"
            )
        self.longest = min(config.data.max_prompt_tokens, (context or 1 << 30) - new)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.inspect(prompt)[0]

    def inspect(self, prompt: Prompt) -> tuple[list[int], str | None]:
        """Return the tokens, and which part of the prompt they leave out, if any."""
        tokenizer, system = self.tokenizer, self._system
        has_template = tokenizer.chat_template is not None
        if isinstance(prompt, str) and not (has_template and self._wraps_text):
            lost = "task.system, as no chat template is used" if system else None
            return list(tokenizer(prompt, verbose=False)["input_ids"]), lost
        if not has_template:
            raise ValueError("it is a list of messages, and the model has no chat template")
        chat: list[Any] = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        begun = chat[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            chat, add_generation_prompt=not begun, continue_final_message=begun, tokenize=False
        )
        tokens = list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return tokens, _left_out(chat, text)


def _left_out(chat: list[dict[str, Any]], text: str) -> str | None:
    for message in chat:
        # A template may drop an earlier reply's reasoning on purpose, and quote a tool's result.
        if message["role"] not in ("assistant", "tool") and message["content"].strip() not in text:
            return f"a message of {message['role']!r}, which the chat template does not pass on"
    return None
