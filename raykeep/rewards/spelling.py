"""Brings the many ways to write one answer, in LaTeX or plain text, to a single spelling."""

import re
import unicodedata

from raykeep.rewards.units import spelt_out

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp|pi"
_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\cdot "),
        **dict.fromkeys("\N{DIVISION SIGN}\N{FRACTION SLASH}", "/"),
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{UNION}": r"\cup ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "√": r"\sqrt ",
        "。": ". ",
    }
)
_COMMANDS = {
    r"leq?|leqslant": "≤",
    r"geq?|geqslant": "≥",
    r"neq?": "≠",
    r"lt": "<",
    r"gt": ">",
    r"approx": "≈",
    r"in": "∈",
    r"pm": "±",
    r"mid": "|",
    r"degree": "°",
    r"[dtc]frac": r"\\frac",
    r"[dt]binom": r"\\binom",
    r"times": r"\\cdot",
    r"varnothing|emptyset": r"\\{\\}",
    r"Omega(?=\W*$)(?<=[\d ]\\Omega)": " ohm",
    r"(?:left|right)\.?|[bB]igg?[lr]?|displaystyle|rm|bf|boxed|fbox": "",
    r"q?quad": " ",
}
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\\\": "\N{RETURN SYMBOL}",  # a matrix's next row, which no rule below may touch
        r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))": "",
        r"\\\$": "¤",
        r"\$|\\[()\[\]]|\\!|(?<!\w)\*\*|\*\*(?![\w(-])": "",
        r"\\[,;: ]|~": " ",
        **{rf"\\(?:{names})(?![a-zA-Z])": sign for names, sign in _COMMANDS.items()},
        r"\^\s*(?:\{\s*\\circ\s*\}|\\circ)": "°",
        r"\\%": "%",
        r" != ?": " ≠ ",
        r"<=": "≤",
        r">=": "≥",
        r"\*\*": "^",
        r"\\mathbb\s*\{R\}": r"(-\\infty,\\infty)",
        r"\s+": " ",
        "\N{RETURN SYMBOL}": r"\\\\",
    }.items()
]
_RAISED = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_TEXT = re.compile(r"\\(?:(text(?:rm|normal)?|mathrm|mbox)|textbf|textit|mathbf) ?\{([^{}]*)\}")
_AFTER_A_VALUE = re.compile(r"(?:[\d}°/]|\\pi|\\cdot) *$")
_BARE_FUNCTION = re.compile(rf"(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z])")
_GROUPS = re.compile(
    r"(?<![\d.^_])(?<!\d[, ])[1-9]\d{0,2}(?:(?:,\d{3})+(?!,\d)|(?: \d{3})+(?! \d))(?!\d)"
)
_BRACKET = r"\\begin|\\end|\\[lr]angle|[(\[{}\])]"
_OPENING = "(", "[", "{", r"\begin", r"\langle"


def tidied(text: str) -> str:
    text = _RAISED.sub(r"^{\g<0>}", text)
    text = unicodedata.normalize("NFKC", _VULGAR.sub(r" \g<0>", text)).translate(_SIGNS)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    for _ in range(2):  # one may be in another
        text = _TEXT.sub(_as_plain_text, text)
    return _BARE_FUNCTION.sub(r"\\\1", " ".join(text.split())).rstrip(" .")


def _as_plain_text(found: re.Match[str]) -> str:
    """Upright type after a value makes a letter a unit, and not a variable."""
    may_be_a_unit = found[1] and _AFTER_A_VALUE.search(found.string[: found.start()][-9:])
    return f" {spelt_out(found[2]) if may_be_a_unit else found[2]} "


def without_digit_groups(text: str) -> str:
    return _GROUPS.sub(lambda number: re.sub("[, ]", "", number[0]), text)


def split(text: str, separator: str) -> list[str]:
    """Split outside all brackets. The separators are at the odd places of the result."""
    parts, depth, start = [], 0, 0
    for found in re.finditer(rf"({_BRACKET})|{separator}", text):
        if found[1]:
            depth += 1 if found[1] in _OPENING else -1
        elif depth == 0:
            parts += [text[start : found.start()].strip(), found[0].strip()]
            start = found.end()
    return [*parts, text[start:].strip()]


def bracketed(text: str) -> tuple[str, str] | None:
    """Return the pair of brackets that is around all the text, and what is between them."""
    found = re.fullmatch(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])", text)
    depth = 0
    for bracket in re.findall(_BRACKET, found[2]) if found else ():
        if (depth := depth + (1 if bracket in _OPENING else -1)) < 0:
            return None
    return ((found[1] + found[3]).replace("\\", ""), found[2].strip()) if found else None
