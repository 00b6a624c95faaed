import math
import os

import pytest

from raykeep import RaykeepError
from raykeep.diagnose.errors import cause_of_exception
from raykeep.recipes.config import Reward
from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.tasks.reward_worker import RewardInput, RewardWorker
from raykeep.recipes.tasks.rewards import Rewards
from raykeep.recipes.tasks.rows import Row

FUNCTIONS = """
import os, time

async def as_in_trl(prompts, completions, completion_ids, level, trainer_state, log_metric, **rest):
    log_metric("seen", trainer_state.global_step)
    assert prompts[0][0]["role"] == "user" and completion_ids[0] == [5]
    return [None if c[0]["content"] == "none" else n for c, n in zip(completions, level)]

def moody(completions):
    texts = [each[0]["content"] for each in completions]
    time.sleep(600 * ("hang" in texts))
    if "crash" in texts:
        os._exit(1)
    return [float("nan") if text == "nan" else 1 / (text != "raise") for text in texts]

def judged(completions):
    raise ValueError("no verdict") from ConnectionRefusedError(111, "refused")

def one_number(completions):
    return 1.0
"""


@pytest.mark.parametrize(
    ("name", "completion", "reward"),
    [
        ("exact_match", "<think>7</think> <answer>1,000.0</answer>", 1),
        ("math", "<think>1000</think> <answer>999</answer>", 0),
        ("raykeep.rewards:math", r"\boxed{10^3}", 1),
        ("format", "<think>a\nb</think>\n<answer>c</answer>\n", 1),
        ("format", "<answer>c</answer>", 0),
    ],
)
def test_the_built_in_rewards_get_the_answers_column(name, completion, reward):
    worker = RewardWorker("reward_model.truth", Reward().pattern, os.getcwd(), [])
    assert worker.load([name]) is None
    for prompt in ("?", [{"role": "user", "content": "?"}]):
        problem = Problem(prompt, Row("a.csv, line 2", {"reward_model.truth": "1000"}))
        assert worker.call(name, [RewardInput(problem, completion, [5])], 0, 1).values == [reward]


@pytest.fixture
def score(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)

    def score(texts, functions, **settings):
        chat = [{"role": "user", "content": "?"}]
        rows = [Row(f"a.csv, line {n}", {"answer": "yes", "Level": n}) for n in range(len(texts))]
        attempts = [RewardInput(Problem(chat, r), t, [5]) for r, t in zip(rows, texts, strict=True)]
        return Rewards(Reward(functions, **settings), "answer", 9).score(attempts, 4)

    return score


def test_functions_by_module_and_by_name_add_up_with_their_weights(score):
    scores = score(["no", "yes", "none"], ["mine.as_in_trl", "exact_match"], weights=[0.5, 3])
    assert scores.totals == [0, 3.5, 0]
    assert scores.metrics == {
        "reward/seen": 4,
        "reward/as_in_trl": 0.5,
        "reward/exact_match": 1 / 3,
    }


def test_a_sample_on_which_a_reward_fails_is_named_and_left_out(score, capsys):
    scores = score(["raise", "fine", "nan", "hang", "crash"], ["mine.py:moody"], timeout=1)
    assert [math.isnan(each) for each in scores.totals] == [True, False, True, True, True]
    warnings = capsys.readouterr().err
    assert "line 0: the reward moody raised ZeroDivisionError" in warnings
    assert "line 2: the reward moody returned nan; the completion was 'nan'" in warnings
    assert "line 3: the reward moody did not return within reward.timeout" in warnings
    assert "line 4: the reward moody crashed its process" in warnings


@pytest.mark.parametrize(
    ("texts", "function", "settings", "words"),
    [
        (["fine", "nan"], "mine.py:moody", {"strict": True}, "line 1: the reward moody returned"),
        (["raise", "raise"], "mine.py:moody", {}, "on every sample"),
        (["fine"], "mine.py:one_number", {}, "returned 1.0 for 1 completions"),
        (["fine"], "mine.py:absent", {}, "has no function absent"),
        (["fine"], "yours.py:moody", {}, "there is no file yours.py"),
        (["fine"], "exact", {}, "must be exact_match, math, format"),
    ],
)
def test_a_reward_that_is_of_no_use_stops_the_run(score, texts, function, settings, words):
    with pytest.raises(RaykeepError, match=words):
        score(texts, [function], **settings)


def test_a_reward_whose_service_is_down_ends_the_run_with_that_cause(score):
    with pytest.raises(RaykeepError, match="on every sample") as raised:
        score(["fine"], ["mine.py:judged"])
    assert cause_of_exception(raised.value) == "service"
