"""Puts `[hidden]` in the place of each secret in a text, a document or a setting."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

from raykeep.redaction import known
from raykeep.redaction.recognising import (
    HIDDEN,
    Grade,
    Secret,
    grade_of,
    names_in,
    secrets_in,
    spans_in,
)

_SHORTEST = 6  # a shorter value would be found all over any text
_USER_IN_A_URI = re.compile(r"(?<=://)[^\s/:@]+:[^\s@]*@")  # an AWS secret may hold a slash
_OPEN_PART = re.compile(r"^(?:\w+://[^/]+/(?=.{8})|(?:Bearer|Basic) |[^/:]+:(?!/))")
_WITH_A_DIGEST = re.compile(r"(?s).* \(#[0-9a-f]{8}\)")
# The fields of raykeep's documents that may quote the job. The others are names, paths and states,
# which raykeep reads again, and which a password such as "policy" must not spoil.
_QUOTING = {"error", "evidence", "stacks", "stderr", "kernel_log", "ray_exit_detail", "hang"}
_QUOTING |= {"advice", "done", "lost", "notes", "reason", "summary", "text", "command", "processes"}
_SETTINGS = "config", "old", "new"  # which `stored_setting` has dealt with


class Redactor:
    """Hides the secrets that it is given wherever they occur, and any others that it recognises.

    With `Grade.CERTAIN` it leaves alone all that could be something else.
    """

    def __init__(self, secrets: Iterable[Secret], least: Grade = Grade.POSSIBLE) -> None:
        self._least = least
        chosen = (each for each in secrets if least < Grade.CERTAIN or each.is_distinctive)
        spellings = {spelling for each in chosen for spelling in _spellings(each.value)}
        self._known = sorted(spellings, key=len, reverse=True)

    def __call__(self, value: Any, name: str = "") -> Any:
        if isinstance(value, Mapping):
            return {key: self(each, f"{name}.{key}".lstrip(".")) for key, each in value.items()}
        if isinstance(value, list | tuple):
            if not any(isinstance(each, str | Mapping | list | tuple) for each in value):
                return value
            return [*map(self, value, names_in(value, name))]
        if grade_of(name, value) >= self._least:
            return HIDDEN
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        for each in self._known:
            text = text.replace(each, HIDDEN)
        parts, at = [], 0
        for start, end, grade in sorted(spans_in(text)):
            if grade >= self._least:
                parts += [text[at:start], HIDDEN] if start >= at else []
                at = max(at, end)
        return "".join([*parts, text[at:]])


def _spellings(value: str) -> Iterator[str]:
    """Yield the forms in which an error may quote it. HTTP clients give a URL's path alone."""
    forms = value, quote(value, safe="", errors="replace"), unquote(value), repr(value)[1:-1]
    return (each for each in (*forms, _OPEN_PART.sub("", value)) if len(each) >= _SHORTEST)


def redact(value: Any, least: Grade = Grade.POSSIBLE) -> Any:
    """Hide all that this process can recognise: in a text, or anywhere in a JSON value."""
    return _of_this_process(known.ever(), tuple(os.environ.items()), tuple(sys.argv), least)(value)


@lru_cache(4)
def _of_this_process(
    learnt: frozenset[Secret],
    environment: tuple[tuple[str, str], ...],
    command: tuple[str, ...],
    least: Grade,
) -> Redactor:
    return Redactor([*learnt, *secrets_in(dict(environment)), *secrets_in(command)], least)


def redact_quotes(document: Any) -> Any:
    """Hide the secrets in those fields of a document that may quote the job, at any depth."""
    if isinstance(document, list | tuple):
        return [each if isinstance(each, int | float) else redact_quotes(each) for each in document]
    fields = vars(document) if is_dataclass(document) else document
    if not isinstance(fields, dict):
        return document
    return fields | {
        key: redact(each) if key in _QUOTING else redact_quotes(each)
        for key, each in fields.items()
        if each and key not in _SETTINGS
    }


def stored_setting(key: str, value: Any) -> Any:
    """Return a setting as it is stored and compared, and the same again for that result.

    A certain secret is hidden, so that it may be rotated. What may be one is hidden too, and
    followed by a digest, so that a change of it is still noticed.
    """
    if isinstance(value, list):
        return [*map(stored_setting, names_in(value, key), value)]
    if isinstance(value, dict):
        return {name: stored_setting(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, str) and _WITH_A_DIGEST.fullmatch(value):
        return value
    value = redact({key: value}, Grade.CERTAIN)[key]
    if not isinstance(value, str):
        return value
    value = value.replace(f"://{HIDDEN}@", "://")
    if (shown := Redactor(())(value, key)) == value:
        return value
    return f"{shown} (#{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]})"


def stored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: stored_setting(key, value) for key, value in config.items()}


def without_credentials(text: str) -> str:
    """Drop the key and secret of each URI in the text."""
    return _USER_IN_A_URI.sub("", text)
