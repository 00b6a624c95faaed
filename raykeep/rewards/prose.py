"""Picks the value that a sentence states, if there is no doubt which that is."""

import re

from raykeep.rewards.spelling import tidied
from raykeep.rewards.units import CHANGES_THE_VALUE

WORD = re.compile(r"(?<![\\a-zA-Z_])(?<!_\{)(?<!_\{ )(?<!begin\{)(?<!end\{)[a-zA-Z]{3,}")
_WORDS = re.compile(
    r"((?:(?<![\\\w{])(?!and\b|or\b)[a-zA-Z][a-zA-Z']*[a-z](?![\w}^/])|[\u4e00-\u9fff])"
    r"(?:[a-zA-Z']{2,}|\b[aI]\b(?= [a-z]{2})|[\u4e00-\u9fff ,:])*)"
)
_DISPLAY = re.compile(r"\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$", re.S)
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|(?<!:)\n\s*|。")
_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_STATES = re.compile(r"(?:\b(?:is|are|be|was|equals|equal to|get)|[是为得])[ :]*$")
_WORKED_OUT = re.compile(r"\d.*=")
_CONCLUDES = re.compile(r"\b(?:so|thus|hence|therefore|which)\b|所以")
_UNIT = re.compile(r"(?:(?!(?:in|on|at|for|to|is|are|and|so|with|from)\b)[^\W\d_]+ ?){0,2}")
_LONGEST = 4000  # characters at the end of a text


def _sentences(text: str) -> list[str]:
    text = _DISPLAY.sub(lambda formula: " ".join(formula[0].split()), text[-_LONGEST:])
    return [each for each in _BETWEEN_SENTENCES.split(text.strip()) if each]


def stated_value(text: str) -> str | None:
    """Return the value in the last sentence that has any, with its unit, in tidied spelling.

    Of several it is the one in bold type, or the last if it alone follows "is" or a sum.
    """
    if not _WORDS.search(tidied(text[-_LONGEST:])):
        return None
    for sentence in reversed(_sentences(text)):
        whole, bold = tidied(sentence), _BOLD.findall(sentence)
        if CHANGES_THE_VALUE.search(whole) or whole.endswith("?"):
            return None
        parts = ["", *_WORDS.split(tidied(bold[0]) if len(bold) == 1 else whole), ""]
        places = [n for n in range(1, len(parts), 2) if re.search(r"\d|\\[a-z]", parts[n])]
        if not places:
            continue
        if re.search(r"\bor $", parts[(at := places[-1]) - 1]):
            return None
        values = [re.sub(r"^[ ,:]+|(?: and| a|[ ,:!])+$", "", parts[n]) for n in places]
        led = [n for n in places if _STATES.search(parts[n - 1]) or _WORKED_OUT.search(parts[n])]
        is_the_result = at in led and (len(led) == 1 or _CONCLUDES.search(parts[at - 1]))
        if len(set(values)) > 1 and not is_the_result:
            return None
        unit = _UNIT.match(parts[at + 1]) if values[-1] == parts[at].strip(" :") else None
        return f"{values[-1]} {unit[0] if unit else ''}".strip()
    return None
