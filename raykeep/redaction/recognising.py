"""Tells a secret by its name, such as `api_key`, or by its shape, such as a webhook's URL.

A mistake either way does harm: a missed secret leaks, and a setting that is taken for one is not
compared on a resume. So there are two grades. A possible secret is only hidden, and a certain one
may also be rotated.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

HIDDEN = "[hidden]"


class Grade(IntEnum):
    NONE, POSSIBLE, CERTAIN = range(3)


class Secret(NamedTuple):
    name: str
    value: str
    grade: Grade

    @property
    def is_distinctive(self) -> bool:
        """Whether it is certain, and no other text would hold it by chance."""
        is_common = len(self.value) < 8 or self.value.isdigit() or _is_a_word(self.value)
        return self.grade == Grade.CERTAIN and not is_common


class Span(NamedTuple):
    start: int
    end: int
    grade: Grade


_WORDS = "token|secrets?|[a-z]*password|passwd|pwd|passphrase|credentials?|auth|authorization|"
_WORDS += "cookie|signature|sig|apikey|dsn|key|webhooks?"
_POSSIBLE_NAME = re.compile(rf"(?:^|[_.])(?:{_WORDS})(?:[_.]|$)|_(?:pass|pat|keys)$|use_wandb$")
_KINDS_OF_KEY = "api|access|private|secret|ssh|license|account|encryption|signing|master|auth|wandb"
_KINDS_OF_TOKEN = "hf|hub|api|access|auth|bot|session|refresh|bearer|secret|github|slack"
_CERTAIN_NAME = re.compile(
    rf"(?:^|[_.])(?:(?:{_KINDS_OF_KEY})[_.]?keys?|(?:{_KINDS_OF_TOKEN})_token|secret|[a-z]*password"
    r"|passwd|passphrase|pwd|credentials?|cookie|dsn|authorization|webhooks?(?:_urls?)?)$"
    r"|(?:^|\.)(?:token|auth)$|(?:^|[_.])(?:secrets|credentials)\."
)
_ENDS_AS_A_KEY = re.compile(r"(?:token|keys?|pass|pat|auth|use_wandb)(?:_\d+)?$")
# A tokenizer's tokens, a data set's columns, and where or how a secret is kept.
_HARMLESS_NAME = re.compile(
    r"(?:^|[_.])(?:(?:eos|bos|pad|unk|stop|per|max|num)_token|token_ids?$"
    r"|(?:prompt|input|output|label|answer|response|text|image|video|fn|metric|sort|cache)_keys?$"
    r"|(?:path|file|dir|folder|sock|mode|type|name)$)|^(?:pwd|ssh_auth_sock)$"
)
_HARMLESS_VALUE = re.compile(
    r"<\S{1,40}>|\[[A-Z_/]{1,20}\]|[~.]*/\S*\.\w{1,5}|(?i:true|false|none|null)|\s*"
)
_NUMBER = re.compile(r"-?\d{1,11}(?:\.\d+)?(?:e[+-]?\d+)?")
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][a-z]{0,15}\d{0,2}(?:[_./-]|$)){1,6}")
_LIKE_A_KEY = re.compile(r"[\w+/=.~:!-]{12,}", re.ASCII)
_RANDOM = re.compile(r"[A-Za-z0-9]{20}")

# In lower case: NAME=VALUE, "name": "value" and --name value, with any scheme before the value.
_ASSIGNED = re.compile(
    r"(?:token|secret|pass(?:word|wd|phrase)|credentials?|authorization|signature|cookie|sig|"
    r"(?:api|access|private|secret|[_?&.-])key|webhook(?:[_-]url)?|use_wandb)"
    r"""(\\?["']?[ \t]*[=:][ \t]*|["'], *|[ \t]+)(?:"(?:(?:bearer|basic) +)?([^"\n]+)"|"""
    r"""'(?:(?:bearer|basic) +)?([^'\n]+)'|\\?["']?(?:(?:bearer|basic) +)?([^\s"',;&)}\\]+))"""
)
_NAME_AT_THE_END = re.compile(r"[\w.-]*$")
_IN_A_URL = r"""[^\s"'<>)\\]"""
# In each, the last group that has matched is the secret.
_SHAPES = [
    re.compile(each, re.ASCII)
    for each in (
        r"\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|AIza)"
        r"(?=[\w-]{0,80}[A-Za-z0-9]{20})[\w-]+|A[KS]IA[0-9A-Z]{16})",
        r"\b(eyJ[\w-]{8,500}\.[\w-]{8,}\.[\w-]*)",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)",
        r"Bearer +([\w.~+/=-]{8,})",
        r"://([^\s/:@]+:(?!\d+/)[^\s@]{0,200}|[^\s/@]+)@",  # an AWS secret may hold a slash
        rf"https?://(?:hooks?\.[\w.:-]+|[\w.-]{{0,80}}webhook[\w.:-]{{0,80}})/({_IN_A_URL}{{8,}})",
        rf"/(?:webhooks?|bot/v2/hook|services(?=/T[A-Z0-9]+/B))/({_IN_A_URL}{{8,}})|/bot(\d+:[\w-]+)",
        rf"\b(?:slack|discord|tgram|msteams|workflows?|gchat|feishu|dingtalk)://({_IN_A_URL}+)",
        r"--alert[ =]\w+://(\S+)",
    )
]
_ASCII_LOWER = bytes(range(256)).lower()


def _is_a_word(value: str) -> bool:
    """Say whether a value is as a column's or a model's name might be."""
    return _PLAIN_WORDS.fullmatch(value) is not None and (len(value) < 12 or value.isalpha())


@lru_cache(4096)
def _words_of(name: str) -> str:
    return re.sub(r"[^\w.]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def grade_of(name: str, value: object) -> Grade:
    """Judge one value by its name, and where that leaves a doubt by what it looks like."""
    words = _words_of(name)
    if not _POSSIBLE_NAME.search(words) or _HARMLESS_NAME.search(words):
        return Grade.NONE
    is_certain = _CERTAIN_NAME.search(words) is not None
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        is_a_pin = type(value) in (int, str) and words.endswith(("password", "passwd", "api_key"))
        return Grade.CERTAIN if is_a_pin else Grade.NONE
    if value.startswith(HIDDEN) or _HARMLESS_VALUE.fullmatch(value):
        return Grade.NONE
    if name == "--key" and not _RANDOM.search(value):  # as that of `raykeep export`
        return Grade.NONE
    is_plain = _PLAIN_WORDS.fullmatch(value) is not None
    is_like_a_key = _LIKE_A_KEY.fullmatch(value) and not is_plain
    if is_certain or (is_like_a_key and (_ENDS_AS_A_KEY.search(words) or _RANDOM.search(value))):
        return Grade.CERTAIN
    return Grade.NONE if is_plain and not words.endswith(("token", "auth")) else Grade.POSSIBLE


def shaped_in(text: str) -> Iterator[Span]:
    for pattern in _SHAPES:
        for found in pattern.finditer(text):
            yield Span(*found.span(found.lastindex or 0), Grade.CERTAIN)


def spans_in(text: str) -> Iterator[Span]:
    """Yield the parts of a text that have a secret's shape, or follow a secret's name."""
    yield from (each for each in shaped_in(text) if not text.startswith(HIDDEN, each.start))
    # The same length as the text, and many times quicker to search than with IGNORECASE.
    lower = text.encode("ascii", "replace").translate(_ASCII_LOWER).decode()
    for found in _ASSIGNED.finditer(lower):
        name = _NAME_AT_THE_END.search(text[max(found.start(1) - 80, 0) : found.start(1)])
        start, end = found.span(found.lastindex or 0)
        assert name is not None
        is_a_flag = name[0].startswith("--") and not text.startswith("--", start)
        if is_a_flag or "=" in found[1] or ":" in found[1]:  # otherwise it is a word in a sentence
            grade = grade_of(name[0], value := text[start:end])
            if grade:  # prose, such as a prompt, may say "password: guess"
                is_sure = is_a_flag or "=" in found[1] or _LIKE_A_KEY.fullmatch(value)
                yield Span(start, end, grade if is_sure else Grade.POSSIBLE)


def names_in(items: Sequence[object], name: str) -> list[str]:
    """Return the name of each of a list's items: the flag before it, or else the list's own."""
    return [
        str(flag) if _is_a_flag(flag) and not _is_a_flag(item) else name
        for flag, item in pairwise([None, *items])
    ]


def _is_a_flag(word: object) -> bool:
    return isinstance(word, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", word) is not None


def secrets_in(value: object, name: str = "") -> Iterator[Secret]:
    """Yield the secrets in an environment, a nested config or the words of a command."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from secrets_in(each, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for own, each in zip(names_in(value, name), value, strict=True):
            yield from secrets_in(each, own)
    elif isinstance(value, str):
        yield from _secrets_in_text(name, value)


@lru_cache(4096)
def _secrets_in_text(name: str, text: str) -> tuple[Secret, ...]:
    if assigned := re.fullmatch(r"\+*([\w.-]+)=(.*)", text, re.DOTALL) if not name else None:
        name, text = assigned.groups()
    if grade := grade_of(name, text):
        return (Secret(name, text.strip(), grade),)
    if name in ("RAYKEEP_ALERTS", "--alert"):
        return tuple(Secret(name, each, Grade.CERTAIN) for each in text.split())
    return tuple(Secret(name, text[each.start : each.end], each.grade) for each in spans_in(text))
