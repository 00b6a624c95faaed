"""What `doctor` shows of a config's data."""

import json
import sys

import pytest

from raykeep.cli.main import main
from tests.support.tiny_model import SUMS, write_tiny_model

pytestmark = pytest.mark.slow

# It knows no system message.
TEMPLATE = "{% for m in messages if m.role == 'user' %}What is {{ m.content }} {% endfor %}?"
FUNCTIONS = """
import os, time
print('hello')
def broken(completions): return 1 / 0
def one(completions): return [1.0]
def nan(completions): return [float("nan")] * len(completions)
def dies(completions): os._exit(1)
def hangs(completions): time.sleep(60)
def picky(completions): return [each[0]["content"].index("boxed") for each in completions]
def of_texts(completions): return ["boxed" in each for each in completions]
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_tiny_model(tmp_path / "model", SUMS, template=TEMPLATE)
    row = {"prompt": [{"role": "user", "content": "1 + 2"}], "truth": {"is": "Add.\n#### 3"}}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    given = "model=model", "data.path=a.jsonl", "data.answer=truth.is"

    def doctor(*more, code=0):
        capsys.readouterr()
        assert main(["doctor", "grpo", *given, "reward.functions=[math,format]", *more]) == code
        return capsys.readouterr().out

    return doctor


def test_it_shows_the_first_prompt_its_answer_and_that_answers_reward(doctor):
    assert doctor().endswith(
        "ok       data     1 row to train on, with 1 prompt; 0 prompts held out\n\n"
        "The first prompt, from a.jsonl, line 1, as the model will see it (6 tokens):\n"
        "  | What is 1 + 2 ?\n"
        "Its answer: 'Add.\\n#### 3'\n"
        "The final answer in that: '3'\n"
        "That answer's own reward: math 1, format 0\n"
    )


@pytest.mark.parametrize(
    ("override", "name", "level", "words"),
    [
        ("task.system=Hurry", "prompt", "problem", "set data.ignore=[system] to train"),
        ("data.max_prompt_tokens=5", "prompt", "warning", "over 5 tokens"),
        ("data.answer=truth", "data", "problem", "Set data.answer to truth.is"),
        ("reward.functions=[mine.py:broken]", "reward", "problem", "raised ZeroDivisionError"),
        ("reward.functions=[mine.py:one]", "reward", "problem", "not one value each"),
        ("reward.functions=[mine.py:nan]", "reward", "problem", "returned nan"),
        ("reward.functions=[mine.py:dies]", "reward", "problem", "crashed its process"),
        ("reward.functions=[mine.py:hangs] reward.timeout=0.2", "reward", "problem", "within 0.2"),
        ("reward.functions=[mine.py:picky]", "reward", "warning", "raised ValueError"),
        ("reward.functions=[mine.py:picky] reward.strict=true", "reward", "problem", "ValueError"),
        ("reward.functions=[mine.py:of_texts]", "reward", "warning", "own answer scores 0"),
        ("reward.functions=[mine.py:of_texts] reward.completions=text", "reward", "ok", "1 as"),
        ("reward.functions=[mine.py:absent]", "reward", "problem", "has no function absent"),
    ],
)
def test_it_names_what_is_wrong_with_them(doctor, override, name, level, words):
    last = json.loads(doctor(*override.split(), "--json", code=level == "problem"))["checks"][-1]
    assert (last["name"], last["level"], words in last["text"]) == (name, level, True)
