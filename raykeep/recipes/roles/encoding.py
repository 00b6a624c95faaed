"""Turns a prompt into the text and the tokens that the model sees."""

import re
from functools import cached_property
from itertools import takewhile
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig, names_in
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.tasks.messages import as_chat
from raykeep.recipes.tasks.problems import Prompt
from raykeep.util.log import ignoring

_KNOWN_TEMPLATES = (
    r"<\|(?:im_start|start_header_id|user|assistant)\|>|<\uff5c(?:User|Assistant)\uff5c>"
    r"|\[/INST\]|<start_of_turn>|\n(?:Assistant|### Response):(?=\s*\Z|.{0,60}\s*<think>\s*\Z)"
)


class PromptEncoder:
    def __init__(self, config: RecipeConfig, pretrained: Pretrained) -> None:
        self.tokenizer = pretrained.tokenizer()
        self._system, self._wraps_text = config.task.system, config.data.chat
        self._is_templated, self._may_be_lost = config.data.templated, names_in(config.data.ignore)
        new, context = config.sampling.max_new_tokens, pretrained.context()
        if context is not None and new >= context:
            raise RaykeepError(
                f"sampling.max_new_tokens must be below the model's context of {context} tokens"
            )
        self.longest = min(config.data.max_prompt_tokens, (context or 1 << 30) - new)

    def encode(self, prompt: Prompt) -> list[int]:
        return self._encoded(prompt)[0]

    def checked(self, prompt: Prompt) -> list[int]:
        """Encode a prompt of the data, and refuse it if the model would not see a part of it."""
        tokens, roles = self._encoded(prompt)
        for role in roles:
            if role not in self._may_be_lost:
                raise RaykeepError(
                    f"the model would not see a message of {role!r}, as no chat template passes "
                    f"it on. Move its text, or set data.ignore=[{role}] to train without it"
                )
        return tokens

    def _encoded(self, prompt: Prompt) -> tuple[list[int], list[str]]:
        """Return the tokens, and the roles of the messages that they leave out."""
        tokenizer, system = self.tokenizer, self._system
        has_template = tokenizer.chat_template is not None
        chat = as_chat(prompt)
        is_plain = isinstance(prompt, str) and not (has_template and self._wraps_text)
        if is_plain or (self._is_templated and len(chat) == 1):
            return self._as_it_is(chat[0]["content"]), ["system"] * bool(system)
        if not has_template:
            raise ValueError("it is a list of messages, and the model has no chat template")
        if self._is_templated is not False:
            self._require_no_template(chat)
        if system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        begun = chat[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            chat, add_generation_prompt=not begun, continue_final_message=begun, tokenize=False
        )
        # A template may drop an earlier reply's reasoning on purpose, and quote a tool's result.
        asked = (each for each in chat if each["role"] not in ("assistant", "tool"))
        lost = [each["role"] for each in asked if each["content"].strip() not in text]
        return self._tokens(text, add_special_tokens=False), lost

    def _tokens(self, text: str, *, add_special_tokens: bool) -> list[int]:
        found = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(found["input_ids"])

    def _as_it_is(self, text: str) -> list[int]:
        tokens, start = self._tokens(text, add_special_tokens=True), self.tokenizer.bos_token
        if self._is_templated is False or not start or not text.startswith(start):
            return tokens
        own = self._tokens(text, add_special_tokens=False)
        if own != tokens and self._is_templated is None:
            raise _templated_already(start)
        return own

    def _require_no_template(self, chat: list[Any]) -> None:
        """Look up to the first reply, as what follows may be the model's own words."""
        for message in takewhile(lambda each: each["role"] != "assistant", chat):
            if found := self._template.search(message["content"]):
                raise _templated_already(found[0].strip())

    @cached_property
    def _template(self) -> re.Pattern[str]:
        """Matches a known chat template, or what this model's puts around a user's message."""
        patterns = [_KNOWN_TEMPLATES]
        with ignoring(Exception):  # a template raises what it likes
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": "\ue000"}], add_generation_prompt=True, tokenize=False
            )
            before, _, after = (each.strip() for each in text.partition("\ue000"))
            added = self.tokenizer.added_tokens_decoder.values()
            special = [each.content for each in added if each.special and each.content in before]
            patterns += [re.escape(each) for each in special if "think" not in each]
            if before and re.search(r"\w", after):
                patterns.append(rf"\A\s*{re.escape(before)}(?=(?s:.*){re.escape(after)})")
        return re.compile("|".join(patterns))


def _templated_already(mark: str) -> RaykeepError:
    return RaykeepError(
        f"it has {mark!r:.60}, so it seems to be in a chat template already. Set data.templated to "
        "true to use it as it is, or to false if that is part of its text"
    )
