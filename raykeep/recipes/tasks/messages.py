"""Reads a prompt from a cell: text, or messages in OpenAI's or ShareGPT's form."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from raykeep import RaykeepError
from raykeep.recipes.tasks.problems import Prompt
from raykeep.recipes.tasks.rows import Row, folded, is_empty

_IN_ONE_CELL = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def as_text(value: Any) -> Any:
    """Spell a number as text, so that it is the same in every file format."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return value


def as_chat(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def prompt_in(row: Row, column: str) -> Prompt:
    value = as_text(row.require(column))
    if isinstance(value, str):
        if not (_IN_ONE_CELL.match(value) or (value.startswith("[{") and "role" in value[:200])):
            return value
        value = row.parsed(value, f"{column} looks like messages, but is not JSON")
    if not isinstance(value, list):
        raise row.error(f"{column} must be text or a list of messages, not {value!r:.60}")
    return [_message(row, column, each) for each in value]


def _message(row: Row, column: str, given: Any) -> dict[str, Any]:
    message = given if isinstance(given, dict) else {}
    if "role" not in message and isinstance(speaker := message.get("from"), str):
        speaker = folded(unicodedata.normalize("NFKC", speaker)).removesuffix(".")
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    if isinstance(parts := message.get("content"), list):
        message = message | {"content": "".join(_text_of(row, column, each) for each in parts)}
    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
        raise row.error(f"each message in {column} needs a role and a text: {given!r:.80}")
    if len(message) > 2 and not is_empty(message.get("images")):
        raise not_text(row, column)
    return message


def _text_of(row: Row, column: str, part: Any) -> str:
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        raise not_text(row, column)
    if not isinstance(text := part.get("text"), str):
        raise not_text(row, column)
    return text


def not_text(row: Row, column: str) -> RaykeepError:
    return row.error(f"{column} has an image or other media, and the recipes train on text alone")


def history_in(row: Row, column: str) -> list[dict[str, Any]]:
    """Turn Alpaca's pairs of an earlier request and its reply into messages."""
    if is_empty(pairs := row.get(column)):
        return []
    pairs = row.parsed(pairs, f"{column} is not JSON") if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise row.error(f"{column} must be a list of [request, reply] pairs, not {pairs!r:.60}")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [_message(row, column, {"role": role, "content": text}) for role, text in turns]
