"""Measures how often `raykeep.rewards.math` agrees with public answer sets.

FOLDER has a file for each set in `SETS`, such as `asdiv.jsonl`. A right completion is a row's
answer as a model might write it. A wrong one is a near miss, or the next row's answer. The even
rows are for working on the reward, and the odd ones for reporting.
"""

import argparse
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from raykeep import rewards

SETS = {  # and the column with the answer
    "olympiadbench": "final_answer",
    "minerva_math": "solution",
    "asdiv": "answer",
    "math500": "solution",
    "gsm8k": "answer",
    "aqua": "correct",
    "gaokao2023en": "answer",
    "carp_en": "answer",
}
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def _last_box(text: str) -> str:
    start = text.rindex("\\boxed{") + len("\\boxed{")
    depth = 1
    for end in range(start, len(text)):
        if not (depth := depth + (text[end] == "{") - (text[end] == "}")):
            break
    return text[start:end]


def _bare(name: str, row: dict) -> tuple[str, str]:
    """Return the answer as a model would write it in a box, and its unit."""
    text, unit = row[SETS[name]], ""
    if name == "olympiadbench":
        text = text[0]
    elif name == "math500":
        text = row["answer"]
    elif name == "minerva_math":
        text = re.sub(r"^(-?[\d.]+)e(-?\d+)$", r"\1 \\times 10^{\2}", _last_box(text).strip())
    elif name == "gsm8k":
        text = text.rpartition("####")[2]
    elif name == "asdiv" and (found := re.fullmatch(r"(.*) \((.*)\)", text)):
        text, unit = found.groups()
    text = re.sub(r"(?<!\\)\$", "", text).strip().removesuffix(".")
    return text, unit


def _items(row: dict, text: str) -> list[str]:
    """Split the answer of a row that its set marks as having several."""
    return re.split(r",\s*(?![^()]*\))", text) if row.get("is_multiple_answer") else [text]


def _boxed(text: str) -> str:
    return f"After 3 steps we get $\\boxed{{{text}}}$."


def _right(name: str, row: dict) -> Iterator[tuple[str, str]]:
    text, unit = _bare(name, row)
    yield "a box", _boxed(text)
    yield "a label", f"It takes 3 steps.\nAnswer: {text} {unit}"
    if (other := text.replace("\\frac", "\\dfrac").replace("\\left", "")) != text:
        yield "other LaTeX", _boxed(other.replace("\\right", ""))
    if found := re.fullmatch(r"(-?)\\frac\{(\d+)\}\{(\d+)\}", text):
        yield "a slash", _boxed("{}{}/{}".format(*found.groups()))
    if re.fullmatch(r"[1-9]\d{3,}", text):
        yield "digit groups", _boxed(f"{int(text):,}".replace(",", "{,}"))
    if len(items := _items(row, text)) > 1:
        yield "several boxes", " and ".join(f"$\\boxed{{{each}}}$" for each in items)
        yield "another order", _boxed(", ".join(reversed(items)))
    if name == "aqua":
        choice = row["options"]["ABCDE".index(text)][2:]
        yield "a letter with its choice", _boxed(f"\\textbf{{({text})}}\\ {choice}")


def _wrong(name: str, row: dict, following: dict) -> Iterator[tuple[str, str]]:
    text, other = _bare(name, row)[0], _bare(name, following)[0]
    if sorted(re.findall(r"\w", text)) != sorted(re.findall(r"\w", other)):
        yield "the next row's", _boxed(other)
    if digits := list(re.finditer(r"\d", text)):
        for kind, at in ("first", digits[0].start()), ("last", digits[-1].start()):
            changed = str(int(text[at]) % 9 + 1)
            yield f"another {kind} digit", _boxed(text[:at] + changed + text[at + 1 :])
    if _NUMBER.fullmatch(text) and re.search("[1-9]", text):
        yield "the other sign", _boxed(text[1:] if text[0] == "-" else f"-{text}")
        yield "a factor", f"Answer: {text}\\pi square units"
        yield "a hedge", f"$\\boxed{{{text}1}}$ or $\\boxed{{{text}}}$"
        yield "an aside", f"$\\boxed{{{text}1}}$\n\nAnswer: It makes {text}1 parts in {text} days."
    if len(items := _items(row, text)) > 1:
        yield "an item less", _boxed(", ".join(items[1:]))
    if re.fullmatch(r"[A-Za-z]{4,}", text) and text[1] != text[2]:
        yield "an anagram", f"Answer: {text[0]}{text[2]}{text[1]}{text[3:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", choices=["even", "odd"], default="odd")
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    given = parser.parse_args()
    seconds = []
    rewards.math(["\\frac12"], ["0.5"])  # imports the parser
    for name, column in SETS.items():
        if not (path := given.folder / f"{name}.jsonl").exists():
            continue
        rows = [*map(json.loads, path.read_text().splitlines())][given.rows == "odd" :: 2]
        cases, misses = Counter[int](), Counter[int]()
        for row, following in zip(rows, [*rows[1:], rows[0]], strict=True):
            if not _bare(name, row)[0]:
                continue
            for expected, made in (1, _right(name, row)), (0, _wrong(name, row, following)):
                for kind, completion in made:
                    start = time.process_time()
                    is_missed = rewards.math([completion], [row[column]]) != [expected]
                    seconds.append(time.process_time() - start)
                    cases[expected] += 1
                    misses[expected] += is_missed
                    if is_missed and given.show:
                        print(f"  {expected} {kind}: {completion!r} | {_bare(name, row)[0]!r}")
        print(
            f"{name}, {len(rows)} rows: {misses[1]} of {cases[1]} right completions get 0, "
            f"{misses[0]} of {cases[0]} wrong ones get 1",
            flush=True,
        )
    mean, most = sum(seconds) / len(seconds), max(seconds)
    print(f"{mean * 1000:.1f} ms of a core for a completion, and at most {most:.1f} s")


if __name__ == "__main__":
    main()
