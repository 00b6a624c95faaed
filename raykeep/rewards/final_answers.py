"""Finds the final answer in a completion, or in a reference solution.

A model writes whatever it likes, so each search takes time in proportion to the text's length.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

_REASONING = re.compile(r"<(/?)(?:think|thinking|reasoning)>")
_TAG = re.compile(r"<(/?)answer>")
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.S)
_BARE_BOX = re.compile(r"\\boxed ([^\s${]+)")  # as in a few of MATH's solutions
_HASHES = re.compile(r"(?<!#)####(?!#)")
_LABEL = re.compile(
    r"(?im)^[ \t#*_>-]{0,20}(?:the )?(?:final )?answer[*_]{0,2} ?(?::|$)"
    r"|\b(?:final answer|(?-i:Answer))[*_]{0,2}:|答案?[*_]{0,2}[:\uff1a]"
)
_PHRASE = re.compile(
    r"(?i)\b(?:answer|correct (?:option|choice)) is\b:?|答案[是为][:\uff1a]?|故选:?"
)
_SENTENCE = re.compile(
    r"(?:(?<![\\\w])[^\W\d_]{2,20}[^a-zA-Z\\]+){2}|[\u4e00-\u9fff]{2}|^[a-zA-Z]+ is "
)
_AND = re.compile(r"\b(?:and|or)\b|[,;和或、\uff0c]|\\q?quad")
_NEW_THOUGHT = re.compile(
    r"(?i)(?<![_{\d])\d|[.!?。]\s|\b(?:so|thus|hence|therefore|then|which|gives?|finally)\b"
)
_CORRECTION = re.compile(
    r"(?i)\b(?:no|not|wait|but|actually|rather|instead|sorry|mean|oops|wrong|mistake|correction)\b"
)
_TITLE = re.compile(
    r"(?i)[*_]*(?:(?:step|part|case|method|approach|solution|explanation|reasoning|calculation|"
    r"verif\w+|check\w*|conclusion|summary|result|note)s?\b|.{0,200}:[*_]*$)"
)
_NUMBERED = re.compile(r"[*_]*\d{1,3}[.)] +[*_]*[^\W\d]")
_WORDS = re.compile(r"[*_]*[^\W\d_]{2}")
_VALUE = re.compile(
    r"(?:[*_]{1,2}(?=\s))?\s*(\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$|[^\n]{0,1000})", re.S
)
_END_OF_A_SENTENCE = re.compile(r"(?:(?<=[\d$*})])|(?<=[a-z]{4}))\. +(?=[A-Z])|。")
_WRAPPED = re.compile(
    r"\*\*([^*]+)\*\*|\$\$([^$]+)\$\$|\$([^$]+)\$|\\[(\[]((?:(?!\\[(\[]).)+)\\[)\]]"
    r"|\\(?:text|textbf|mathrm|mathbf)\{([^{}]+)\}",
    re.S,
)
_MOST_WRAPPERS = 5
_MOST_MARKS = 40  # that are looked at, from the end
_LONGEST_GAP = 80  # characters between the boxes of one list


class _Mark(NamedTuple):
    """Where an answer is. One that is not certain may be a heading, or a tag in a sentence."""

    is_certain: bool
    start: int
    end: int
    is_a_box: bool = False


def final_answer(text: str) -> str:
    """Return the last answer that is marked outside the reasoning, or else all the text there."""
    return final_answers(text)[0]


def final_answers(text: str) -> tuple[str, str]:
    """Return the final answer, and the same with every box before it that is not taken back."""
    text = _without_reasoning(text)
    marks = [*_tags(text), *_boxes(text), *_hash_lines(text), *_labels(text), *_phrases(text)]
    # A mark inside another starts later, so the innermost is the last.
    filled = (each for each in sorted(marks, reverse=True) if text[each.start : each.end].strip())
    if (last := next(filled, None)) is None:
        return (_unwrapped(text),) * 2
    boxes = [each for each in islice(filled, _MOST_MARKS) if each.is_a_box]
    if boxes and not last.is_a_box and _only_retells(text, last, boxes[0]):
        last = boxes.pop(0)
    in_a_list, others = [last], list[_Mark]()
    for box in boxes if last.is_a_box else ():
        following = (others or in_a_list)[-1]
        if box.end > following.start:  # it is around that one
            continue
        if _CORRECTION.search(gap := text[box.end : following.start]):
            break
        is_joined = len(gap) <= _LONGEST_GAP and _AND.search(gap) and not _NEW_THOUGHT.search(gap)
        (in_a_list if is_joined and not others else others).append(box)
    return _listed(text, in_a_list), _listed(text, in_a_list + others)


def _listed(text: str, marks: list[_Mark]) -> str:
    return ", ".join(dict.fromkeys(_unwrapped(text[e.start : e.end]) for e in reversed(marks)))


def _only_retells(text: str, mark: _Mark, box: _Mark) -> bool:
    """Say whether a mark holds a sentence with the box's answer among its values, or with none."""
    said, boxed = text[mark.start : mark.end][:1000], _unwrapped(text[box.start : box.end])
    if not _SENTENCE.search(said) or _CORRECTION.search(said):
        return False
    mine, theirs = (re.findall(r"\d+(?:\.\d+)?", e.replace(",", "")) for e in (boxed, said))
    return set(mine) <= set(theirs) or not theirs if mine else boxed.casefold() in said.casefold()


def _without_reasoning(text: str) -> str:
    """Drop reasoning, also if the prompt opened it or the token limit cut it off."""
    kept: list[str] = []
    start: int | None = 0  # None within reasoning
    for tag in _REASONING.finditer(text):
        if tag[1]:
            kept, start = kept if start is None else [], tag.end()
        elif start is not None:
            kept.append(text[start : tag.start()])
            start = None
    return "\n".join(kept if start is None else [*kept, text[start:]])


def _tags(text: str) -> Iterator[_Mark]:
    start = None
    for tag in _TAG.finditer(text):
        if tag[1] and start is not None:
            yield _Mark(True, start, tag.start())
        start = None if tag[1] else tag.end()
    if start is not None:
        yield _Mark(False, start, len(text))


def _boxes(text: str) -> Iterator[_Mark]:
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                yield _Mark(True, opening.end(), brace.start(), is_a_box=True)
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    yield from (_Mark(True, *each.span(1), is_a_box=True) for each in _BARE_BOX.finditer(text))


def _hash_lines(text: str) -> Iterator[_Mark]:
    """Yield GSM8K's `#### 36`, which Markdown would take for a heading."""
    every, length = list(_HASHES.finditer(text)), len(text.rstrip())
    for hashes in every:
        mark = _value_after(text, hashes.end())
        value, line = text[mark.start : mark.end], text[max(hashes.start() - 4, 0) : hashes.start()]
        may_be_a_heading = not line.rpartition("\n")[2].strip()
        has_a_body = text.find("\n", mark.end, length) >= 0
        if not may_be_a_heading:
            yield mark
        elif _TITLE.match(value) or (has_a_body and _NUMBERED.match(text, mark.start)):
            continue
        elif not (has_a_body and _WORDS.match(value)):
            yield mark
        elif len(every) == 1:
            yield mark._replace(is_certain=False)


def _labels(text: str) -> Iterator[_Mark]:
    return (_value_after(text, label.end()) for label in deque(_LABEL.finditer(text), _MOST_MARKS))


def _phrases(text: str) -> Iterator[_Mark]:
    for phrase in deque(_PHRASE.finditer(text), _MOST_MARKS):
        mark = _value_after(text, phrase.end())
        if not re.match(r"(?i)(?:in)?correct|right|wrong", text[mark.start : mark.end]):
            yield mark._replace(is_certain=False)


def _value_after(text: str, position: int) -> _Mark:
    """Mark the rest of the line, or else the next line or formula, up to the end of a sentence."""
    value = _VALUE.match(text, position)
    assert value is not None
    start, end = value.span(1)
    stop = _END_OF_A_SENTENCE.search(text, start, end) or _TAG.search(text, start, end)
    return _Mark(True, start, stop.start() if stop else end)


def _unwrapped(answer: str) -> str:
    """Take off bold type, math delimiters and a last full stop."""
    for _ in range(_MOST_WRAPPERS):
        answer = re.sub(r"^The (?:final )?answer is:? ", "", answer.strip().removesuffix("."))
        if wrapped := _WRAPPED.fullmatch(answer):
            answer = wrapped[wrapped.lastindex or 0]
        elif answer.count("**") == 1:  # it began before the label
            answer = answer.removesuffix("**")
        else:
            break
    return answer.strip()
