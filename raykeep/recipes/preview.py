"""Reads a recipe's data for `raykeep doctor`, and shows its first problem as a run would use it."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.config import RecipeConfig
from raykeep.recipes.models import hub, model_files
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.encoding import PromptEncoder
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER, RewardInput, RewardWorker
from raykeep.rewards import final_answer

Finding = tuple[str, str, str]  # a check's name, level and text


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
        first = problems[0]
        example = {"row": first.row.where, **self._prompt(first), **self._answer(first)}
        return self._findings, example

    def _prompt(self, problem: Problem) -> dict[str, Any]:
        """Apply the chat template. Of a model on the hub, only the tokenizer is downloaded."""
        name, unknown = self._config.model, {"prompt": problem.prompt, "tokens": None}
        try:
            folder = model_files.local(name) or hub.download_description(name, f"model: {name}")
            self._encoder = encoder = PromptEncoder(self._config, Pretrained(name, folder))
        except RaykeepError as error:
            self._findings.append(("prompt", "warning", f"it is shown as in the data: {error}"))
            return unknown
        try:
            tokens, left_out = encoder.inspect(problem.prompt)
        except Exception as error:  # a template raises what it likes
            text = f"{problem.row.where}: the prompt cannot be used: {error}"
            self._findings.append(("prompt", self._severity, text))
            return unknown
        if left_out:
            self._findings.append(("prompt", "warning", f"the model does not see {left_out}"))
        if len(tokens) > encoder.longest:
            text = f"the first has over {encoder.longest} tokens, and will be left out"
            self._findings.append(("prompt", "warning", text))
        shown = encoder.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return {"prompt": shown, "tokens": len(tokens)}

    def _answer(self, problem: Problem) -> dict[str, Any]:
        """Score the answer as if it were the completion."""
        config, answer = self._config, problem.row.get(self._config.data.answer)
        text = answer[0] if isinstance(answer, list) and answer else answer
        text = text if isinstance(text, str) else None
        rewards: dict[str, float | None] = {}
        worker = RewardWorker(config.data.answer, config.reward.pattern, os.getcwd(), sys.path)
        for name in config.reward.functions:
            with redirect_stdout(sys.stderr):
                if error := worker.load([name]):
                    self._findings.append(("reward", self._severity, error))
                elif text is not None:
                    rewards[name] = self._reward(worker, name, problem, text)
        is_compared = text is not None and not set(WITH_AN_ANSWER).isdisjoint(rewards)
        final = final_answer(str(text)) if is_compared else None
        return {"answer": answer, "final_answer": final, "rewards": rewards}

    def _reward(self, worker: RewardWorker, name: str, problem: Problem, text: str) -> float | None:
        tokens = []
        if self._encoder is not None:
            tokens = self._encoder.tokenizer.encode(text, add_special_tokens=False)
        reply = worker.call(name, [RewardInput(problem, text, tokens)], 0, self._config.steps)
        if reply.error:
            self._findings.append(("reward", "warning", f"on that answer, {name} {reply.error}"))
            return None
        value = reply.values[0]
        return value if value == value else None


def _counted(problems: Problems, noun: str) -> str:
    return f"{len(problems)} {noun}{'s' * (len(problems) != 1)}"
