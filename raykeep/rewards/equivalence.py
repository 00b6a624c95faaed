"""Decides whether two final answers say the same: as choices, lists, relations or quantities.

Where a form can be read in two ways, the answers differ, as a wrong reward teaches the model more
harm than a missed one.
"""

import re
from fractions import Fraction

from raykeep.rewards import units, values
from raykeep.rewards.prose import stated_value
from raykeep.rewards.spelling import bracketed, split, tidied, without_digit_groups

_LETTER = re.compile(r"(?i)(?:(?:option|choice) |选)?\(? ?([a-k]) ?\)?")
_CHOICE = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?(?:\( ?([A-K]) ?\)[.:]?|([A-K]) ?(?:\)|[.:] )|\(([a-e])\) ) ?(.+)"
)
_ANOTHER_CHOICE = re.compile(
    r"(?<![\w)])\( ?[A-K] ?\)| [B-K][).] |(?:^|[,/] ?|\b(?:or|and) )[A-K](?:[).:,]|$)"
)
_BETWEEN_ITEMS = r"(?:[,;] ?)?(?:\bor\b|或{})|[,;]|\\cup"
_RELATION = r"[=≈∈<>≤≥≠]"
_TURNED = str.maketrans("<>≤≥", "><≥≤")
_NAME = re.compile(r"(?:\\angle ?)?(?:\\?[a-zA-Z]+)(?: ?_ ?(?:\w|\{[^{}]*\}))?(?: ?\([\w, ]+\))?")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?[|:](.*)\\\}")
_IN_A_BASE = re.compile(r"(\d[\dA-F.]*|[A-F][\dA-F]+) ?_ ?\{? ?(\w+) ?\}?")
_CLOCK = re.compile(r"\d?\d:\d\d")
_BARE_WORDS = re.compile(r"[^\W\d_]+(?:[ '][^\W\d_]+)*")
_LONGEST, _MOST_ITEMS = 2000, 40


def are_equivalent(given: str, right: str) -> bool:
    """Two sentences are never compared by their values alone, as their words may differ."""
    mine, theirs = (tidied(each) if len(each) <= _LONGEST else None for each in (given, right))
    if mine and theirs and _same_answer(mine, theirs):
        return True
    if theirs and (stated := stated_value(given)) and _same_answer(stated, theirs):
        return True
    stated = stated_value(right) if len(right.split()) > 2 else None  # and not "Team 2"
    return bool(mine and stated and _same_answer(mine, stated))


def _same_answer(given: str, right: str) -> bool:
    if given == right:
        return True
    (mine, my_text), (theirs, their_text) = _choice(given), _choice(right)
    if mine and theirs:
        return mine == theirs
    return _same_lists(my_text, their_text)


def _choice(text: str) -> tuple[str | None, str]:
    """Split `(D) 45` into its letter and its text."""
    if found := _LETTER.fullmatch(text):
        return found[1].upper(), found[1]
    if (found := _CHOICE.fullmatch(text)) and not _ANOTHER_CHOICE.search(found[4]):
        return (found[1] or found[2] or found[3]).upper(), found[4]
    return None, text


def _items(text: str, *, has_groups: bool = True) -> list[str]:
    """Return the items of a list, a set or a union. `±` makes two."""
    if found := _SET_BUILDER.fullmatch(text):
        text = found[1].strip()
    elif (pair := bracketed(text)) and pair[0] == "{}":
        text, has_groups = pair[1], has_groups and text[0] == "{"
    # Between inequalities, "and" is no mere comma.
    conjunction = "" if re.search("[<>≤≥]", text) else r"|\band\b|和"
    if has_groups and not re.search(r"[(\[][^()\[\]]*\d,\d", text):
        text = without_digit_groups(text)
    items = split(text, _BETWEEN_ITEMS.format(conjunction))[::2]
    return [
        signed
        for each in items
        for signed in ([each.replace("±", s) for s in "+-"] if each.count("±") == 1 else [each])
    ]


def _same_lists(given: str, right: str) -> bool:
    mine, theirs = _items(given), _items(right)
    if len(mine) > len(theirs):  # 100,200 may be two numbers
        is_repeated = len(theirs) == 1 and len(mine) < 4 and " and " not in given
        if is_repeated and all(_same_item(each, theirs[0]) for each in mine):
            return True
        theirs = _items(right, has_groups=False)
    elif len(mine) < len(theirs):
        mine = _items(given, has_groups=False)
    names = [split(each, "=")[0] for each in theirs if "=" in each]
    is_named = len(set(names)) == len(theirs) > 1  # x = 1, y = 2
    is_ordered = ";" in right or (is_named and "=" not in given)
    if len(theirs) == 1 < len(mine) and "{" not in given[:2] and re.fullmatch(r"\(.*\)", right):
        is_a_point = r"\cup" not in given and " or " not in given
        theirs, is_ordered = _coordinates(right) if is_a_point else theirs, True
    elif is_named and len(mine) == 1:
        mine, is_ordered = _coordinates(given), True
    if len(mine) != len(theirs) or len(mine) > _MOST_ITEMS or not any(theirs):
        return False
    if is_ordered:
        return all(map(_same_item, mine, theirs))
    for each in theirs:
        if (match := next((m for m in mine if _same_item(m, each)), None)) is None:
            return False
        mine.remove(match)
    return True


def _coordinates(text: str) -> list[str]:
    pair = bracketed(split(text, "=")[-1])
    return split(pair[1], ",")[::2] if pair and pair[0] == "()" else [text]


def _same_item(given: str, right: str) -> bool:
    if _unspaced(given) == _unspaced(right):
        return True
    mine, theirs = split(given, _RELATION), split(right, _RELATION)
    if len(mine) == len(theirs) == 1:
        return _same_term(given, right)
    if len(mine) > 1 and len(theirs) > 1:
        return _same_relation(mine, theirs)
    if len(mine) > 1:
        is_exact = "≈" in mine and "." not in right and not _NAME.fullmatch(mine[-3])
        value = _value_of(mine[:-2] if is_exact else mine, is_given=True)
        return value is not None and _same_term(value, right)
    value = _value_of(theirs, is_given=False)
    return value is not None and _same_term(given, value)


def _unspaced(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _value_of(relation: list[str], *, is_given: bool) -> str | None:
    """Return the 5 of `x = 5` and `2 + 3 = 5`, but not of `2x = 5`; or `x < 5` as an interval."""
    first, signs = relation[0], "".join(relation[1::2])
    if set(signs) <= set("=≈∈"):
        is_a_name = _NAME.fullmatch(first) or re.fullmatch(r"\([a-z, ]+\)", first)
        letters = re.sub(r"\\[a-zA-Z]+|_ ?(?:\w|\{[^{}]*\})", "", first)
        is_worked_out = not (re.search("[a-zA-Z]", letters) and re.search(r"\d", letters))
        is_worked_out &= is_given or not re.search(r"[-+\d]", letters)  # x + y = 1 is a line
        return relation[-1] if is_a_name or is_worked_out or not signs else None
    if set(signs) <= set(">≥"):
        relation = [each.translate(_TURNED) for each in reversed(relation)]
    if len(relation) == 3:
        is_below = _NAME.fullmatch(relation[0])
        relation = [r"-\infty", "<", *relation] if is_below else [*relation, "<", r"\infty"]
    if len(relation) != 5 or not _NAME.fullmatch(relation[2]) or set(relation[1::2]) - set("<≤"):
        return None
    low, opening, _, closing, high = relation
    return f"{'(' if opening == '<' else '['}{low},{high}{')' if closing == '<' else ']'}"


def _same_relation(mine: list[str], theirs: list[str]) -> bool:
    if _variable(mine) == _variable(theirs) is not None:
        one, other = _value_of(mine, is_given=True), _value_of(theirs, is_given=False)
        if one and other and _same_term(one, other):
            return True
    if len(mine) != 3 or len(theirs) != 3:
        return mine[1::2] == theirs[1::2] and all(map(_same_term, mine[::2], theirs[::2]))
    sign = values.factor_between(*(f"({each[0]})-({each[2]})" for each in (mine, theirs)))
    return sign != 0 and theirs[1] == (mine[1] if sign > 0 else mine[1].translate(_TURNED))


def _variable(relation: list[str]) -> str | None:
    names = [each for each in relation[::2] if _NAME.fullmatch(each) and each != r"\infty"]
    return _unspaced(names[0]) if names else None


def _same_term(given: str, right: str) -> bool:
    if _unspaced(given) == _unspaced(right):
        return True
    pairs = bracketed(given), bracketed(right)
    mine, theirs = (split(pair[1], "[,;]")[::2] if pair else [] for pair in pairs)
    if any(
        text.startswith(r"\{") and pair for text, pair in zip((given, right), pairs, strict=True)
    ):
        inner = (pair[1] if pair and pair[0] == "{}" else None for pair in pairs)
        one, other = next(inner) or given, next(inner) or right
        return _same_lists(one, other)
    if len(mine) > 1 or len(theirs) > 1:  # a tuple or an interval
        is_alike = len(mine) == len(theirs) and len({pair and pair[0] for pair in pairs}) == 1
        return is_alike and all(map(_same_item, mine, theirs))
    if _BARE_WORDS.fullmatch(both := f"{given} {right}") and max(map(len, both.split())) > 1:
        return given.casefold() == right.casefold()
    return _same_quantity(given, right)


def _same_quantity(given: str, right: str) -> bool:
    mine = units.quantity(given, letters_are_units=False)
    theirs = units.quantity(right, letters_are_units=bool(mine.unit))
    if not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", theirs.value):
        mine = units.quantity(given, letters_are_units=True)
    ratio = Fraction(mine.scale, theirs.scale)
    if not units.can_be_the_same(mine.unit, theirs.unit):
        return False
    if ("percent" in mine.unit) != ("percent" in theirs.unit):
        share = Fraction(1, 100) if "percent" in mine.unit else Fraction(100)
        if values.have_one_value(mine.value, theirs.value, ratio * share):
            return True
        if re.match(r"-?0?\.", mine.value):  # 0.5% is not 0.5, though 25% may be 25
            return False
    return _same_value(mine.value, theirs.value, ratio)


def _same_value(given: str, right: str, ratio: Fraction) -> bool:
    if ratio == 1 and _unspaced(given) == _unspaced(right):
        return bool(right)
    bases = [_IN_A_BASE.fullmatch(each) for each in (given, right)]
    if bases[1]:  # the question has then named the base
        return bases[0].groups() == bases[1].groups() if bases[0] else given == bases[1][1]
    if bases[0] and given[0].isdigit():
        return bases[0][2] == "10" and bases[0][1] == right
    if ":" in given and ":" in right:
        mine, theirs = given.split(":"), right.split(":")
        pairs = zip(map(str.strip, mine), map(str.strip, theirs), strict=False)
        return len(mine) == len(theirs) and all(values.have_one_value(*each) for each in pairs)
    if _CLOCK.match(given) or _CLOCK.match(right):
        return False
    given, right = (re.sub(r"^([^:]+):([^:]+)$", r"(\1)/(\2)", each) for each in (given, right))
    return values.have_one_value(given, right, ratio)
