"""Takes the unit off a value, and says whether two units can mean the same. None is converted."""

import re
from typing import NamedTuple

# The names of each unit of measure. A plural's "s" is left off.
_MEASURES = """
    meter metre m|centimeter centimetre cm|millimeter millimetre mm|kilometer kilometre km
    |nanometer nm|inch inche in|foot feet ft|yard yd|mile mi|gram g|kilogram kg|milligram mg
    |pound lb|ounce oz|liter litre L|milliliter millilitre ml|second sec s|millisecond ms|minute min
    |hour hr h|day|week|month|year|degree deg °|radian rad|dollar usd ¤|cent|euro €
    |percent percentage pct %
    |square sq ^2|cubic cu ^3|newton N|joule J|kilojoule kj|watt W|kilowatt kw|volt V|ampere amp A
    |kelvin K|celsius C|fahrenheit F|pascal pa|hertz hz|electronvolt ev|ohm|mph|am|pm|kb|mb|gb
"""
_NAMES = {name: line.split()[0] for line in _MEASURES.split("|") for name in line.split()}
_SCALES = {"ten": 10, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12, "dozen": 12, "万": 10**4, "亿": 10**8}
_FILLERS = {"of", "the", "a", "in", "total", "unit", "per", "st", "nd", "rd", "th"}
# With one of these, the number beside it is not what the text says.
CHANGES_THE_VALUE = re.compile(
    r"(?i)\b(?:not?|never|cannot|neither|wrong|incorrect|than|least|most|between|except|plus|minus"
    r"|negative|squared(?<!s squared)|cubed|factorial|root|twice|half|halves|(?:third"
    r"|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth)s|or (?:more|less))\b"
    r"|n't\b|[不半]|[大小]于"
)
_PIECE = r"[^\W\d_]+|[°%€¤]|\^ ?(?:\{ ?-?\d ?\}|-?\d)"
_TAIL = re.compile(rf"(?:(?:{_PIECE})(?![a-zA-Z])|[ /()'.-]|\\cdot)+")
_START = re.compile(r"(?<![\\a-zA-Z])\(?(?:[a-zA-Z]+|[°%€¤]|[\u4e00-\u9fff])")
_END_OF_A_VALUE = re.compile(r"(?:[\d})!]|\\pi|(?<![a-zA-Z])[a-zA-Z] ) *$")
_LETTER = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])")
_MAY_BE_A_PRODUCT = "mg", "ms", "am", "pa"
_LONGEST_UNIT = 60  # characters


class Quantity(NamedTuple):
    value: str
    scale: int = 1
    unit: frozenset[str] = frozenset()


def spelt_out(unit: str) -> str:
    """Give the short units in a text their names, so that none is taken for variables."""
    unit = _LETTER.sub(lambda letter: _NAMES.get(letter[0], letter[0]), unit)
    return _NAMES[unit.strip()] if unit.strip() in _MAY_BE_A_PRODUCT else unit


def quantity(text: str, *, letters_are_units: bool) -> Quantity:
    """Split `23 (marbles)` or `5 km/h`. The `m` of `5 m` may as well be a variable."""
    sign = re.match(r"(-?) ?([¤€£¥]) ?", text)
    text, words = (sign[1] + text[sign.end() :], [sign[2]]) if sign else (text, [])
    for start in _START.finditer(text, max(len(text) - _LONGEST_UNIT, 0)):
        value, tail = text[: start.start()], text[start.start() :]
        is_a_value = _END_OF_A_VALUE.search(value) and re.search(r"\d|\\pi", value)
        if is_a_value and _opens_a_unit(value, tail, letters_are_units) and _is_a_unit(tail):
            text, words = value.strip(), words + re.findall(_PIECE, tail.replace(r"\cdot", " "))
            break
    scale, names = 1, set()
    for word in map(_singular, words):
        if factor := _SCALES.get(word) or _SCALES.get(word[0]):
            scale *= factor
        elif word not in _FILLERS or words == ["in"]:
            names.add(_NAMES.get(word, word))
    return Quantity(text, scale, frozenset(names))


def _opens_a_unit(value: str, tail: str, letters_are_units: bool) -> bool:
    word, is_apart = _singular(re.findall(_PIECE, tail)[0]), value.endswith(" ")
    if is_apart and re.match(
        r"\((?:.*[A-Za-z]{2}s|.*[a-z]{4})|[A-Za-z]{1,3}[- ][a-z]{4}|[A-Z]{2,}s", tail
    ):
        return True  # as in (cds), T-shirts and DVDs
    if is_apart and tail == f"({word})" and word in _NAMES:
        return True
    if word == "°":
        return not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", value)
    if word.isascii() and word.isalpha() and (len(word) == 1 or word in _MAY_BE_A_PRODUCT):
        is_a_time = word == "am" and ":" in value
        return is_a_time or (letters_are_units and is_apart and word in _NAMES)
    if word in _NAMES or not word.isascii() or (word in _FILLERS and value[-1].isdigit()):
        return True
    is_a_product = word in "abcdefgh" or not re.search("[aeiou]|[^xz]y", word)
    return is_apart and len(word) > 2 and not is_a_product


def _is_a_unit(tail: str) -> bool:
    is_a_formula = re.search(r" - |[a-z]\(", tail) or tail.count("(") != tail.count(")")
    return bool(_TAIL.fullmatch(tail)) and not is_a_formula and not CHANGES_THE_VALUE.search(tail)


def _singular(word: str) -> str:
    word = re.sub("[{} ]", "", word)
    if len(word) == 1:
        return word
    return word.lower().removesuffix("s") if len(word) > 2 else word.lower()


def can_be_the_same(one: frozenset[str], other: frozenset[str]) -> bool:
    """Say whether one only leaves out what the other says: `23`, `23 pies`, `23 small pies`."""
    mine, theirs = (each.intersection(_NAMES.values()) for each in (one, other))
    return mine == theirs if mine and theirs else one <= other or other <= one
