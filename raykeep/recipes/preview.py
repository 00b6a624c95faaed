"""Reads a recipe's data for `raykeep doctor`, and shows its first problem as a run would use it."""

from collections.abc import Callable
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.models import hub, model_files
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.encoding import PromptEncoder
from raykeep.recipes.tasks.problems import Problems
from raykeep.recipes.tasks.reward_trial import STOPS, own_answer, tried
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER
from raykeep.rewards import final_answer

Finding = tuple[str, str, str]  # a check's name, level and text
_PROMPTS_CHECKED, _ROWS_SCORED = 2000, 3


class Preview:
    """`severity` is the level of what would stop a bundled recipe."""

    def __init__(self, config: RecipeConfig, severity: str) -> None:
        self._config, self._severity = config, severity
        self._findings: list[Finding] = []
        self._encoder: PromptEncoder | None = None

    def of(
        self, read: Callable[..., tuple[Problems, Problems]]
    ) -> tuple[list[Finding], dict[str, Any] | None]:
        def warn(text: str) -> None:
            self._findings.append(("data", "warning", text))

        try:
            problems, held_out = read(self._config, warn)
        except RaykeepError as error:
            return [*self._findings, ("data", self._severity, str(error))], None
        rows, prompts = _counted(problems, "row"), _counted(problems.distinct(), "prompt")
        counts = f"{rows} to train on, with {prompts}; {_counted(held_out, 'prompt')} held out"
        self._findings.insert(0, ("data", "ok", counts))
        if not problems:
            return self._findings, None
        example = {"row": problems[0].row.where, **self._prompt(problems), **self._answer(problems)}
        return self._findings, example

    def _prompt(self, problems: Problems) -> dict[str, Any]:
        """Apply the chat template. Of a model on the hub, only the tokenizer is downloaded."""
        name, unknown = self._config.model, {"prompt": problems[0].prompt, "tokens": None}
        try:
            folder = model_files.local(name) or hub.download_description(name, f"model: {name}")
            self._encoder = encoder = PromptEncoder(self._config, Pretrained(name, folder))
        except RaykeepError as error:
            self._findings.append(("prompt", "warning", f"it is shown as in the data: {error}"))
            return unknown
        for each in problems.distinct()[:_PROMPTS_CHECKED]:
            try:
                encoder.checked(each.prompt)
            except Exception as error:  # a template raises what it likes
                text = f"{each.row.where}: the prompt cannot be used: {error}"
                self._findings.append(("prompt", self._severity, text))
                return unknown
        tokens = encoder.encode(problems[0].prompt)
        if len(tokens) > encoder.longest:
            text = f"the first has over {encoder.longest} tokens, and will be left out"
            self._findings.append(("prompt", "warning", text))
        shown = encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return {"prompt": shown, "tokens": len(tokens)}

    def _answer(self, problems: Problems) -> dict[str, Any]:
        """Score the answer as if it were the completion."""
        config, text = self._config, own_answer(self._config, problems[0])
        rewards: dict[str, float | None] = {}
        for name in config.reward.functions:
            value, fault = tried(config, name, problems.distinct()[:_ROWS_SCORED], self._tokens)
            if fault is not None:
                level = self._severity if fault[0] == STOPS else fault[0]
                self._findings.append(("reward", level, fault[1]))
            if text is not None:
                rewards[name] = value
        is_compared = not set(WITH_AN_ANSWER).isdisjoint(rewards)
        final = final_answer(str(text)) if is_compared else None
        answer = problems[0].row.get(config.data.answer) or text
        return {"answer": answer, "final_answer": final, "rewards": rewards}

    def _tokens(self, text: str) -> list[int]:
        if self._encoder is None:
            return [0] * len(text.split())  # so that a reward of the length has one
        return list(self._encoder.tokenizer.encode(text, add_special_tokens=False))


def _counted(problems: Problems, noun: str) -> str:
    return f"{len(problems)} {noun}{'s' * (len(problems) != 1)}"
