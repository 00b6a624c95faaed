"""Compares two formulas by their exact values, which for variables are taken at fixed points.

There is no absolute tolerance, nothing is simplified, and a number that is too large to compute
equals only one that is written alike.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from random import Random
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.core.function import AppliedUndef

from raykeep.rewards.prose import WORD
from raykeep.util.log import ignored, ignoring

_NORMALIZATION = NormalizationConfig(malformed_operators=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?")
_SCIENTIFIC = re.compile(r"([-+]?[\d.]+) ?(?:\\cdot|\*|x) ?10 ?\^ ?\{? ?([-+]?) ?(\d{1,4}) ?\}?")
_FREE = r"(?<![\d.^_/])(?<![\^_] )"  # a number that is no exponent, index or denominator
_INDEX = r"(?: ?_ ?(\w|\{[^{}]*\}))?"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\frac ?(\d) ?(\d)": r"\\frac{\1}{\2}",
        r"\\frac ?(\d)": r"\\frac{\1}",
        r"(\\frac ?\{[^{}]*\}) ?(\d)": r"\1{\2}",
        rf"{_FREE}(\d+) ?(\\frac ?\{{ ?\d+ ?\}} ?\{{ ?\d+ ?\}})": r"(\1+\2)",
        rf"{_FREE}(\d+) (\d+/\d+)": r"(\1+\2)",
        r"\^ ?(-\d+|\d*\.\d+)": r"^{\1}",
        r"\^ ?\(([^()]*)\)": r"^{\1}",
        r"\\sqrt ?(\d+)": r"\\sqrt{\1}",
        r"\\sqrt ?\(([^()]*)\)": r"\\sqrt{\1}",
        r"([\d.]+) ?°": r"(\1\\cdot\\pi/180)",
        r"(?<=\d)\.(?!\d|\\overline)": "",
        r"(\d*)\.(\d*)(?:\\overline ?\{(\d+)\})?": lambda n: _fraction(*n.groups("")),
        # The parser takes any two numbers side by side for a mixed number: 2(3) for 5.
        r"[(\[](?:[\d/ {}]|\\frac)+[)\]](?! ?[\^!{])": r"\g<0>^{1}",
        r"\\frac ?\{[\d ]+\} ?\{[\d ]+\}(?= ?(?:[\d{]|\\frac))": r"\g<0>\\cdot ",
        r"(?<![\^_])\d(?= ?\{)": r"\g<0>\\cdot ",
        # The parser takes these letters for constants or operators, or drops them.
        rf"\\(gamma|Gamma)(?![a-zA-Z]){_INDEX}": lambda n: _renamed(n[1], n[2]),
        rf"(?<![a-zA-Z\\])([EI]){_INDEX}": lambda n: _renamed(n[1], n[2]),
        r"(?<=\^)(?:[TH]|\{[TH]\})": lambda n: f"{{{_renamed(n[0], None)}}}",
    }.items()
]
_UNREADABLE = re.compile(rf"{_FREE}\d+ \d|!!|'|\\(?:prime|gcd|lcm)|[^ -~]")
_NOT_COMPUTED = sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit
_HAS_STEPS = sympy.floor, sympy.ceiling, sympy.Max, sympy.Min, sympy.Abs, sympy.Mod
_LONGEST = 400  # characters
_MOST_BITS, _LARGEST_FACTORIAL = 100_000, 5000
_DIGITS_OF_A_FLOAT, _DIGITS_OF_A_ROUNDING = 15, 6
# The sign and the greatest size of the variables at each point. A sign of 0 is drawn for each.
_POINTS = (1, 1), (1, 3), (1, 9), (-1, 1), (-1, 9), (0, 3), (0, 3)
_MORE_POINTS = *((1, size) for size in range(10, 26)), (1, 4000), (-1, 4000)


def _fraction(whole: str, digits: str, repeated: str) -> str:
    value = Fraction(int(whole + digits), 10 ** len(digits))
    if repeated:
        value += Fraction(int(repeated), (10 ** len(repeated) - 1) * 10 ** len(digits))
    return rf"(\frac{{{value.numerator}}}{{{value.denominator}}})"


def _renamed(letter: str, index: str | None) -> str:
    name = re.sub("[{} ]", "", letter + (index or ""))
    return rf"\xi_{{{int.from_bytes(name.encode(), 'big')}}} "


def _decimal(text: str) -> Decimal | None:
    if found := _SCIENTIFIC.fullmatch(text):
        text = "{}e{}{}".format(*found.groups())
    if not _DECIMAL.fullmatch(text):
        return None
    number = Decimal(text)
    is_a_float = "." in text and len(number.as_tuple().digits) in (16, 17)
    short = Decimal(f"{number:.{_DIGITS_OF_A_FLOAT - 1}e}").normalize()
    # As 0.30000000000000004 is, which a program has written for 0.3.
    return short if is_a_float and len(short.as_tuple().digits) < 11 else number


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    if len(text) > _LONGEST:
        raise ValueError("too long")
    if (number := _decimal(text)) is not None:
        return sympy.Rational(*number.as_integer_ratio())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    if _UNREADABLE.search(text) or _has_a_word(text):
        raise ValueError("no formula")
    found = latex2sympy(text, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)
    unknown = found.atoms(AppliedUndef, sympy.Derivative, *_NOT_COMPUTED)
    constants = {sympy.Symbol("i"): sympy.I, sympy.Symbol("e"): sympy.E}
    with sympy.evaluate(False):
        return found.xreplace({each: sympy.Symbol(str(each)) for each in unknown} | constants)


def _has_a_word(text: str) -> bool:
    """Tell `melon` from `4abc`, `xyz` and `2RC`."""
    return any(len(word) > 3 and re.search("[aeiou]", word[1:]) for word in WORD.findall(text))


def _at(formula: Any, point: dict[Any, Any]) -> Any:
    """Compute from the inside out, so that each step's size is known before it is taken."""
    if isinstance(formula, sympy.MatrixBase):
        return formula.applyfunc(lambda each: _at(each, point))
    if not formula.args:
        return point.get(formula, formula)
    values = [_at(each, point) for each in formula.args]
    if isinstance(formula, sympy.Pow | sympy.exp):
        base, exponent = [sympy.E, *values][-2:]
        bits = max((_bits(each) for each in base.atoms(sympy.Rational)), default=2)
        if base not in (0, 1, -1) and abs(exponent.evalf()) * bits > _MOST_BITS:
            raise OverflowError
        if base.is_negative and exponent.is_Rational and exponent.q % 2:  # the real root
            return (-1) ** (exponent.p % 2) * (-base) ** exponent
    elif isinstance(formula, sympy.factorial | sympy.binomial | sympy.gamma) and (
        abs(values[-1].evalf()) > _LARGEST_FACTORIAL or abs(values[0].evalf()) > 10**9
    ):
        raise OverflowError
    return formula.func(*values)


def _bits(number: Any) -> int:
    return int(max(abs(number.p), number.q)).bit_length()


def _values(one: Any, other: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the values of both at each point. The variable `n` is a natural number."""
    variables = sorted(one.free_symbols | other.free_symbols, key=str)
    points = _POINTS + _MORE_POINTS * (one.has(*_HAS_STEPS) or other.has(*_HAS_STEPS))
    draw = Random(0)
    for number, (sign, size) in enumerate(points if variables else points[:1], 1):
        point = {}
        for each in variables:
            value = sympy.Rational(draw.randrange(size * 50, size * 100) | 1, 101)
            natural = sympy.Integer(number if size < 100 else size + number)
            point[each] = natural if each.name == "n" else value * (sign or draw.choice((1, -1)))
        yield _at(one, point), _at(other, point)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, sympy.MatrixBase) or isinstance(other, sympy.MatrixBase):
        is_alike = getattr(one, "shape", None) == getattr(other, "shape", None)
        return is_alike and all(map(_are_equal, one, other))
    if one == other or (one.is_Rational and other.is_Rational):
        return bool(one == other)
    mine, theirs = one.evalf(40), other.evalf(40)
    if not (mine.is_finite and theirs.is_finite and abs(mine - theirs) * 10**30 <= abs(mine)):
        return False
    try:
        return bool((one - other).evalf(5, maxn=500, strict=True) == 0)
    except PrecisionExhausted as error:  # no digit of the difference shows
        ignored(error)
        return True


def _is_real(value: Any) -> bool:
    return isinstance(value, sympy.MatrixBase) or bool(value.evalf().is_extended_real)


def _is_rounded(text: str, exact: Any) -> bool:
    """Say whether the text is `exact` to six digits or more, as 0.333333 is a third."""
    number = _decimal(text)
    if number is None or "." not in text or exact.free_symbols:
        return False
    _, digits, exponent = number.as_tuple()
    is_fine = len(digits) >= _DIGITS_OF_A_ROUNDING and int(exponent) < 0
    exact = _at(exact, {})
    if not is_fine or exact.is_Integer or not _is_real(exact):
        return False
    return bool(abs(exact - _parsed(text)).evalf() * 2 <= sympy.Integer(10) ** exponent)


def have_one_value(given: str, right: str, ratio: Fraction = Fraction(1)) -> bool:
    """Say whether `given`, times `ratio`, is `right`. What cannot be computed is not."""
    try:
        one, other = _parsed(given), _parsed(right)
        if ratio != 1:
            one = sympy.Mul(one, sympy.Rational(ratio), evaluate=False)
        elif one == other:
            return not one.has(sympy.zoo, sympy.nan)
        elif (_decimal(given) is None) != (_decimal(right) is None) and (
            _is_rounded(given, other) or _is_rounded(right, one)
        ):
            return True
        is_complex, compared = one.has(sympy.I) or other.has(sympy.I), 0
        is_constant = not (one.free_symbols or other.free_symbols)
        for mine, theirs in _values(one, other):
            if not (is_complex or is_constant or _is_real(mine) or _is_real(theirs)):
                continue  # the point is outside the domain of both
            if mine.has(sympy.zoo, sympy.nan) or not _are_equal(mine, theirs):
                return False
            compared += 1
    except Exception as error:  # the parser and SymPy raise what they like
        ignored(error)
        return False
    return compared > 0


def factor_between(given: str, right: str) -> int:
    """Return the sign of the constant by which one formula is a multiple of the other, or 0."""
    with ignoring(Exception):
        ratios = [mine / theirs for mine, theirs in _values(_parsed(given), _parsed(right))]
        if len(ratios) > 1 and all(_are_equal(each, ratios[0]) for each in ratios):
            return int(sympy.sign(ratios[0].evalf()))
    return 0
