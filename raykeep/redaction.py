"""Keeps credentials out of what is shown, sent or stored, as far as they can be recognised."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "[hidden]"
_WORDS = "token|secret|secrets|password|passwd|pwd|passphrase|credential|credentials|auth|"
_WORDS += "authorization|cookie|signature|sig|apikey|dsn|key"
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})(?:_|$)")
_HARMLESS = re.compile(r"(?:^|_)(?:eos|bos|pad|unk|stop|per|max|num)_token|token_ids?$|auth_mode")
# Without one of these words, `key` may be a column's name, as in prompt_key, and `token` a unit.
_CERTAIN = re.compile(
    r"(?:^|_)(?:(?:api|access|private|ssh|license|account|encryption|signing|master)_?keys?|secrets?"
    r"|pass\w*|pwd|credentials?|cookie|dsn|authorization)(?:_|$)|(?:^|_)(?:token|auth)$"
)
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][a-z]{0,15}\d{0,2}(?:[_./-]|$)){1,6}")
_SPECIAL_TOKEN = re.compile(r"<\S{1,40}>|\[[A-Z_/]{1,20}\]")
_SHORTEST = 6  # a shorter value would be found all over any text

# Of NAME=VALUE, "name": "value" and --name value, and the quote or scheme before the value.
_ASSIGNED = re.compile(
    r"(?:token|secret|pass(?:word|wd|phrase)|credentials?|authorization|signature|"
    r"(?:api|access|private|secret)[_-]?key)"
    r"""(["']?[ \t]*[=:][ \t]*|[ \t]+)(["']?(?:(?:bearer|basic) +)?)([^\s"',;&)}]+)"""
)
_SHAPED = re.compile(
    r"(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-)[\w-]{16,}|A[KS]IA[0-9A-Z]{16}|"
    r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
_IN_A_URL = re.compile(r"://[^\s/@]+@")
_BEARER = re.compile(r"Bearer +[\w.~+/=-]{8,}")
_ASCII_LOWER = bytes(range(256)).lower()
_USER_IN_A_URI = re.compile(r"(?<=://)[^\s/:@]+:[^\s@]*@")  # an AWS secret may hold a slash
_ALERT = re.compile(r"(--alert[ =])\S+")


def without_credentials(text: str) -> str:
    """Drop the key and secret of each URI in the text, and the URL of an `--alert`."""
    return _USER_IN_A_URI.sub("", _ALERT.sub(rf"\1{HIDDEN}", text))


def _is_secret(name: str, value: object) -> bool:
    """Judge by the name, and where that leaves a doubt, by whether the value is ordinary words."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not _SECRET_NAME.search(words) or _HARMLESS.search(words) or words == "pwd":
        return False
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in texts):
        return True
    harmless = [_SPECIAL_TOKEN] if _CERTAIN.search(words) else [_SPECIAL_TOKEN, _PLAIN_WORDS]
    return not all(any(kind.fullmatch(str(each)) for kind in harmless) for each in texts)


class Redactor:
    def __init__(self, *sources: Mapping[str, Any]) -> None:
        """Learn the values that `sources` have under a secret's name, to hide them anywhere."""
        found = {value for source in sources for value in _secret_values(source, False)}
        self._known = sorted(found, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        if isinstance(value, dict):
            return {
                name: HIDDEN
                if isinstance(each, str | list) and _is_secret(name, each)
                else self(each)
                for name, each in value.items()
            }
        return value

    def _text(self, text: str) -> str:
        for known in self._known:
            text = text.replace(known, HIDDEN)
        # The same length as the text, and many times quicker to search than with IGNORECASE.
        lower = text.encode("ascii", "replace").translate(_ASCII_LOWER).decode()
        for found in reversed(list(_ASSIGNED.finditer(lower))):
            word = lower[: found.start(1)][-80:].rsplit(None, 1)[-1]
            if found[1].strip() or word.startswith("--"):  # otherwise it is a word in a sentence
                text = text[: found.start(3)] + HIDDEN + text[found.end(3) :]
        text = _BEARER.sub(f"Bearer {HIDDEN}", _SHAPED.sub(HIDDEN, text))
        return _IN_A_URL.sub(f"://{HIDDEN}@", text)


def _secret_values(value: Any, under_a_secret: bool) -> list[str]:
    if isinstance(value, Mapping):
        pairs = ((each, under_a_secret or _is_secret(name, each)) for name, each in value.items())
        return [found for pair in pairs for found in _secret_values(*pair)]
    if isinstance(value, list):
        return [found for each in value for found in _secret_values(each, under_a_secret)]
    return [value] if under_a_secret and isinstance(value, str) and len(value) >= _SHORTEST else []
