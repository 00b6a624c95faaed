"""Reward functions that were written for verl, ms-swift or TRL are called as they expect."""

import os
import sys

import pytest

from raykeep.recipes.tasks.conventions import RewardInput
from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.tasks.reward_worker import RewardWorker
from raykeep.recipes.tasks.rows import Row

CHAT = [{"role": "user", "content": "6 * 7?"}]
ROW = {"data_source": "sums", "reward_model": {"ground_truth": 42}, "extra_info": {"index": 3}}
FUNCTIONS = """
def of_verl(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info.pop("index"), ground_truth) == ("sums", 3, 42)
    return int(solution_str) == ground_truth

async def with_figures(solution_str, ground_truth, **kwargs):
    return {"score": solution_str == "42", "acc": int(solution_str), "pred": solution_str}

def in_a_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": int(s) == truth} for s, truth in zip(solution_strs, ground_truths)]

def without_a_score(solution_str, ground_truth):
    return {"acc": 1}

class ORM:
    def __init__(self, args=None, **kwargs):
        self.args = args

class Plain:
    def __call__(self, completions, solution, **kwargs):
        return [right in text for text, right in zip(completions, solution)]

class OfSwift(ORM):
    def __init__(self, args, **kwargs):
        super().__init__(args)

    async def __call__(self, texts, messages, is_truncated, **kwargs):
        assert [each[-1]["content"] for each in messages] == texts and is_truncated == [False, True]
        return [text == "42" for text in texts]

plain, of_swift = Plain(), OfSwift(None)

def of_open_r1(prompts, completions, solution):
    assert prompts[0][0]["role"] == "user"
    return [each[0]["content"] == right for each, right in zip(completions, solution)]
"""


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # to which the worker adds the file's folder
    (tmp_path / "mine.py").write_text(FUNCTIONS)

    def call(name, answer="answer", prompt=CHAT, completions=None):
        name = name if ":" in name else f"{tmp_path}/mine.py:{name}"
        worker = RewardWorker(answer, "", os.getcwd(), [], completions)
        assert worker.load([name]) is None
        problem = Problem(prompt, Row("a.json, line 1", ROW | {answer: "42", "solution": "42"}))
        attempts = [RewardInput(problem, "42", [5]), RewardInput(problem, "40", [5], False)]
        return worker.call(name, attempts, 0, 1)

    return call


@pytest.mark.parametrize("answer", ["answer", "reward_model.ground_truth"])
@pytest.mark.parametrize(
    "name", ["of_verl", "with_figures", "in_a_batch", "Plain", "OfSwift", "of_swift"]
)
def test_a_convention_that_is_certain_needs_no_key(call, name, answer):
    for completions in None, "messages":
        reply = call(name, answer, completions=completions)
        assert (reply.values, reply.error) == ([1, 0], None)


def test_the_figures_beside_a_score_are_logged(call):
    assert call("with_figures").metrics == {"acc": 41}
    assert call("without_a_score").error == "returned {'acc': 1}, which has no 'score'"


def test_the_key_asks_for_texts_or_messages(call):
    assert call("plain").values == [0, 0]
    assert call("plain", completions="text").values == [1, 0]
    assert call("of_open_r1", prompt="6 * 7?", completions="messages").values == [1, 0]
