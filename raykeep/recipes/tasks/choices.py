"""Writes a row's choices as lines of the prompt, each with the label that its answer uses."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from raykeep.recipes.tasks.messages import as_text
from raykeep.recipes.tasks.rows import Row, is_empty


def choices_in(row: Row, columns: Sequence[str], first: str, answer: Any = None) -> str:
    """One column has a list, labels with their texts, or a text. Of several, each has a choice."""
    values = [row.get(each) for each in columns]
    value = values[0] if len(values) == 1 else values
    if isinstance(value, str) and re.match(r"""\s*(?:\[\s*["'{]|\{\s*["'])""", value):
        value = row.parsed(value, f"{columns[0]} is not JSON")
    if is_empty(value) or isinstance(value, str):
        return value if isinstance(value, str) else ""
    labels, given = _labelled(value)
    texts: list[Any] = [as_text(each) for each in given] if isinstance(given, list) else [None]
    while texts and is_empty(texts[-1]) and isinstance(given, list):  # this row has fewer
        texts.pop()
    if not all(isinstance(each, str) for each in texts) or len(texts) > len(ascii_uppercase):
        raise row.error(f"{', '.join(columns)} must hold up to 26 texts, not {value!r:.60}")
    own = (rf"\s*\(?{letter}\s?[).:]" for letter in ascii_uppercase)
    if all(re.match(label, text, re.I) for label, text in zip(own, texts, strict=False)):
        return "\n".join(texts)
    if labels is None:
        numbers = range(int(first), int(first) + len(texts)) if first.isdigit() else None
        labels = [*map(str, numbers or ascii_uppercase)]
        if not numbers and str(answer := as_text(answer)).isdigit() and answer not in texts:
            raise row.error(
                f"the answer is {answer}, and the choices would be labelled A, B and so on. Set "
                "data.first_label to 0 or 1, as the answers count"
            )
    return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False))


def _labelled(value: Any) -> tuple[list[Any] | None, Any]:
    """Return the choices' own labels, if they have any, and their texts."""
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        value = {key: [each.get(key) for each in value] for key in ("label", "text")}
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels = value.get("label")
        return (labels if labels and all(labels) else None), value["text"]
    return (list(value), list(value.values())) if isinstance(value, dict) else (None, value)
