"""Turns rows into prompts, and samples them in a repeatable order."""

import hashlib
import json
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, TypeVar

from raykeep import RaykeepError
from raykeep.recipes.tasks.tables import Row

T = TypeVar("T")
Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    prompt: Prompt
    row: Row  # its other columns


def problem_of(row: Row, prompt: str, answer: str, *, needs_answer: bool) -> Problem:
    found = _prompt(row, prompt)
    value = row.require(answer) if needs_answer else row.get(answer)
    if row.may_have_decimal_commas and re.fullmatch(r"-?[\d.]+,\d+", value or ""):
        raise row.error(
            f"the comma in {value} is ambiguous; write a decimal point, or save the file with "
            "commas between its columns"
        )
    rest = {
        k: v for k, v in row.values.items() if k not in (row.column(prompt), row.column(answer))
    }
    if row.column(answer) is not None:
        rest[answer] = _as_text(value)
    return Problem(found, Row(row.where, rest))


def _as_text(value: Any) -> Any:
    """Spell a number as text, so that it is the same answer in every file format."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return value


def _prompt(row: Row, column: str) -> Prompt:
    value = _as_text(row.require(column))
    if isinstance(value, str) and value.startswith("[{") and "role" in value[:200]:
        try:  # messages in one cell of a table
            value = json.loads(value)
        except ValueError as error:
            raise row.error(f"{column} looks like messages, but is not JSON: {error}") from error
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise row.error(f"{column} must be text or a list of messages, not {value!r:.60}")
    for each in value:
        if not isinstance(each, dict) or not all(
            isinstance(each.get(key), str) for key in ("role", "content")
        ):
            raise row.error(f"each message in {column} needs a role and a text: {each!r:.80}")
    return value


def hold_out(
    problems: Sequence[Problem], count: int, seed: int
) -> tuple[list[Problem], list[Problem]]:
    """Split off at most a fifth of the distinct prompts, none of which is then trained on."""
    prompts = list(dict.fromkeys(repr(each.prompt) for each in problems))
    held = set(random.Random(seed).sample(prompts, min(count, len(prompts) // 5)))
    train = [each for each in problems if repr(each.prompt) not in held]
    return train, [each for each in problems if repr(each.prompt) in held]


def fingerprint(problems: Sequence[Problem]) -> str:
    """Hash the rows, with the same result wherever and in whichever format they are stored."""
    digest = hashlib.sha256()
    for each in problems:
        values = sorted((key.casefold(), str(value)) for key, value in each.row.values.items())
        digest.update(json.dumps([each.prompt, values], sort_keys=True, default=str).encode())
    return digest.hexdigest()[:16]


class PromptSampler(Generic[T]):
    """Goes through the problems over and over, in a new order each epoch.

    `settings` stands for those of the run, which a resume has already compared. If they have
    changed on purpose, other problems are accepted, and are gone through from their start.
    """

    def __init__(
        self, problems: Sequence[T], seed: int, fingerprint: str = "", settings: str = ""
    ) -> None:
        self._settings = settings
        self.has_new_settings = False
        self._problems = problems
        self._seed = seed
        self._fingerprint = fingerprint
        self._dealt = 0
        self._epoch = -1
        self._order: list[T] = []

    def next_batch(self, count: int) -> list[T]:
        hand: list[T] = []
        while len(hand) < count:
            epoch, start = divmod(self._dealt + len(hand), len(self._problems))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, list(self._problems)
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
            hand += self._order[start : start + count - len(hand)]
        self._dealt += count
        return hand

    def state_dict(self) -> dict[str, Any]:
        return {"dealt": self._dealt, "fingerprint": self._fingerprint, "settings": self._settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_new_settings = state.get("settings", self._settings) != self._settings
        is_same = state["fingerprint"] == self._fingerprint
        if not is_same and not self.has_new_settings:
            raise RaykeepError(
                "the data has other rows than when this run began; put them back to resume it, "
                "or choose a new run folder"
            )
        self._dealt = state["dealt"] if is_same else 0
