"""Reads coding tasks in CURE's format, builds their prompts, and parses the completions."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from raykeep.recipes.cure.config import CureConfig
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.rows import Row, is_empty
from raykeep.recipes.tasks.splits import print_warning, split_problems
from raykeep.recipes.tasks.tables import Warn
from raykeep.util.log import ignoring

_BUNDLED = Path(__file__).with_name("tasks.jsonl")


class Test(NamedTuple):
    input: str
    output: str


def read_tasks(config: CureConfig, warn: Warn = print_warning) -> tuple[Problems, Problems]:
    """Return the training and the held-out tasks. Each one's prompt asks for its program."""

    def convert(rows: Iterator[Row]) -> Iterator[Problem]:
        first, left_out, kept = None, 0, 0
        for row in rows:
            row.lookup("test_input")
            if _texts(row, "test_input") or _texts(row, "test_output"):
                kept += 1
                yield _task(row, config)
            else:
                first, left_out = first or row, left_out + 1
        if first and not kept:
            raise first.error("test_input is empty, as in every other task")
        if first:
            warn(
                f"left out {left_out} of {left_out + kept} tasks with no test, first {first.where}"
            )

    return split_problems(config, config.data.path or str(_BUNDLED), "question", convert, warn)


def _task(row: Row, config: CureConfig) -> Problem:
    question, seconds = row.require("question"), row.get("test_time_limit") or 1
    if not isinstance(question, str):
        raise row.error(f"question must be text, not {question!r:.60}")
    if row.get("exe_method") not in (None, "stdin"):
        raise row.error(
            "exe_method must be stdin: a program reads its input, and prints its output"
        )
    with ignoring(ValueError, TypeError):
        seconds = float(seconds)
    if not isinstance(seconds, float) or not 0 < seconds < math.inf:
        raise row.error(f"test_time_limit must be a number of seconds, not {seconds!r:.60}")
    row.require("test_input")
    tests, examples = _tests(row, "test")[: config.cure.true_tests], _tests(row, "example")
    shown = "".join(f"\n\nExample:\n{_written(each)}" for each in examples[:1])
    question = question.strip() if config.data.strip else _without_blank_lines(question)
    question, start = question + shown, str(row.get("program_start") or "")
    values = {"question": question, "start": start, "seconds": seconds, "tests": tests}
    request = "Write a Python program that reads with input() and prints only the answer."
    prompt = _asking(f"{question}\n\n{request}", f"```python\n{start}")
    return Problem(prompt, Row(row.where, values))


def _without_blank_lines(text: str) -> str:
    """Trim a text that becomes a paragraph of the prompt. Its first line keeps its indentation."""
    return re.sub(r"\A\s*\n", "", text).rstrip()


def _tests(row: Row, kind: str) -> list[Test]:
    inputs, outputs = (_texts(row, f"{kind}_{side}") for side in ("input", "output"))
    if len(inputs) != len(outputs):
        raise row.error(f"{kind}_input has {len(inputs)} entries, and {kind}_output {len(outputs)}")
    return list(map(Test, inputs, outputs))


def _texts(row: Row, column: str) -> list[str]:
    if is_empty(found := row.get(column)):
        return []
    if isinstance(found, str):  # in one cell of a table
        found = row.parsed(found, f"{column} must be a list of texts, and is not JSON")
    if not isinstance(found, list) or not all(isinstance(v, str | int | float) for v in found):
        raise row.error(f"{column} must be a list of texts, not {found!r:.60}")
    return list(map(str, found))


def _written(test: Test) -> str:
    return f"Input:\n{test.input.strip()}\nOutput:\n{test.output.strip()}"


def _asking(request: str, opening: str) -> list[dict[str, Any]]:
    """Build a chat whose answer is begun, so that even a small model keeps to the form."""
    return [{"role": "user", "content": request}, {"role": "assistant", "content": opening}]


def asking_for_a_test(task: Problem) -> Problem:
    request = f"{task.row.values['question']}\n\nGive another example, in the same form."
    return Problem(_asking(request, "Input:\n"), task.row)


def program_in(completion: str, task: Problem) -> str:
    return f"{task.row.values['start']}{completion}".partition("```")[0].strip("\n")


def unit_test_in(completion: str) -> Test | None:
    match = re.match(
        r"(.*?)\s*Output:\s*(.+?)(?:\n\s*\n|\s*(?:Input|Example)\b|\s*$)", completion, re.S
    )
    return Test(match[1].strip() + "\n", match[2]) if match else None
