"""Tells a tool's own words from quoted ones, and picks out lines that merely sound like trouble."""

import re

from raykeep.diagnose.log_lines import Line

_SAMPLE = re.compile(
    r"\b(?:samples?|prompts?|completions?|responses?|generat(?:ed|ion)|question|answer|assistant)"
    r"\b[\w #\[\]]{0,12}[:=]",
    re.IGNORECASE,
)
HANDLED = re.compile(r"\b(?:retrying|will retry|skipping|skipped|ignoring|ignored)\b", re.I)
_SUSPECT = re.compile(
    r"(?<![\w/.=-])(?:errors?|fatal|critical|panic(?:ked)?|abort(?:ed|ing)?|fail(?:ed|ure)|cannot"
    r"|could not|unable to|crash(?:ed)?|died|denied|not found|no such|exception|traceback)"
    r"(?![\w/=-])(?![\"']?:? *(?:0|false|none)\b)|^\[?[EF]\d{3,4} \d",
    re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"(?<!nccl )warn|\binfo\b|debug|\b(?:0|no|without) (?:error|fail|worker)|^\[?[IW]\d{3,4} ", re.I
)


def is_quoted(line: Line, at: int) -> bool:
    """Say whether a match is model output, a setting, or someone's words about a message."""
    before = line.text[: max(at, 0)]
    in_quotes = (
        before.count('"') % 2 or before.count("`") % 2 or re.search(r"[=:(,] ?'[^']*$", before)
    )
    return bool(in_quotes or _SAMPLE.search(before) or _SAMPLE.search(line.prefix))


def is_suspect(line: Line) -> bool:
    match = _SUSPECT.search(line.whole)
    if match is None or _HARMLESS.search(line.whole[: match.end()]) or HANDLED.search(line.text):
        return False
    return not is_quoted(line, match.start() - len(line.prefix))
