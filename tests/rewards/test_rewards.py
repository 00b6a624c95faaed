"""`math` and `exact_match` judge one final answer."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import raykeep
from raykeep.rewards import exact_match, final_answer, math


@pytest.mark.parametrize(
    "completion",
    [
        "48",
        "<think>4 * 12 = 47</think><answer>48</answer>",
        "so 47, I think.</think>\n\n48",
        "<answer>48</answer><think>or \\boxed{47}</think>",
        "<reasoning>\\boxed{47}</reasoning>\n<answer>\n48\n</answer>",
        "I use <answer> tags. <answer>47</answer> No: <answer>48</answer>",
        "<answer>48",
        "\\boxed{48} is in no <answer> tag, but 47 is not either",
        "<answer>$\\boxed{48}$</answer>",
        "<answer>Answer: 48</answer>",
        "\\boxed{47}, no, \\boxed{48}, in \\boxed{} as asked. That is 4 boxes.",
        "\\boxed{48} and then cut off in \\boxed{4",
        "$\\boxed 48$",
        "\\fbox{\\text{48}}",
        "The answer is $47$? No.\n#### 48",
        "So the result is #### 48",
        "####\n48",
        "#### 48\nThat took 3 steps.",
        "#### 48. I hope that 1 line helps.",
        "#### Step 1\nMultiply.\n#### Step 2\n\\boxed{48}",
        "\\boxed{48}\n#### Verification\n48 / 4 = 12",
        "\\boxed{48}\n#### 2. Divide again\n48 / 4 = 12",
        "\\boxed{48}\n#### Going backwards\n48 / 4 = 12",
        "\\boxed{48}\n##### 7",
        "\\boxed{48}\n#### Explanation",
        "4 times 12.\nAnswer: 48",
        "4 times 12. Answer: $48$.",
        "**Answer:** 48\nAnything else in 2 words?",
        "**Answer: 48**",
        "**Final Answer**: **48**",
        "#### Final answer\n\n\\[\n48\n\\]\nDone in 2 steps.",
        "#### Answer: 48",
        "\\boxed{48}\nLet me check the answer: 4 * 12",
    ],
)
def test_both_judge_the_last_answer_that_is_marked_outside_the_reasoning(completion):
    assert final_answer(completion) == "48"
    for reward in (math, exact_match):
        answers = ["48", 48, "Four twelves.\n#### 48", "47", "12", "4", "2"]
        assert reward(completions=[completion] * 7, answer=answers) == [1] * 3 + [0] * 4


@pytest.mark.parametrize(
    ("completion", "answer", "exact", "equivalent"),
    [
        (" Paris. ", "paris", 1, 1),
        ("#### Paris\nI hope that helps.", "Paris", 1, 1),
        ("It is Paris", "Paris", 0, 0),
        ("<answer>1,000.0</answer>", "1000", 1, 1),
        ("\\boxed{1{,}000}", 1000.0, 1, 1),
        ("0.00001", 1e-5, 1, 1),
        ("Ouse", ["the Ouse", "Ouse"], 1, 1),
        ("the Ouse", numpy.array(["the Ouse", "Ouse"]), 1, 1),
        ("Trent", ["the Ouse", "Ouse"], 0, 0),
        ("\\boxed{\\frac{1}{3^{2}}}", "Thus $\\boxed{\\frac{1}{3^{2}}}$.", 1, 1),
        ("\\boxed{\\{1, 2\\}}", "\\{2,1\\}", 0, 1),
        ("\\boxed{\\left\\{ x \\right.}", "\\left\\{ x \\right.", 1, 1),
        ("so \\boxed{\\frac{2}{4}}", "0.5", 0, 1),
        ("<answer>1/2</answer>", "\\frac12", 0, 1),
        ("$(x+1)^2$", "x^2+2x+1", 0, 1),
        ("\\boxed{9}", "It costs $\\boxed{\\$9}$.", 0, 1),
        ("<answer>There are 48 crates.</answer>", "48", 0, 1),
        ("<answer>48 crates</answer>", "48", 0, 1),
        ("#### Solution\nThe total is 48.", "48", 0, 1),
        ("#### Count the crates\nFour.\n#### Multiply them\nThe total is 48.", "48", 0, 1),
        ("<answer>2x + 48</answer>", "48", 0, 0),
        ("<answer>sin x + 48</answer>", "48", 0, 0),
        ("<answer>47 or 48</answer>", "48", 0, 0),
        ("<think>It is \\boxed{48}, but wait", "48", 0, 0),
        ("<think>48</think>", "48", 0, 0),
        ("", "0", 0, 0),
    ],
)
def test_only_math_takes_another_form(completion, answer, exact, equivalent):
    chat = [{"role": "assistant", "content": completion}]
    given = {"completions": [completion, chat], "answer": [answer] * 2, "prompts": ["?"] * 2}
    assert raykeep.rewards.exact_match(**given) == [exact] * 2
    assert raykeep.rewards.math(**given) == [equivalent] * 2


def test_math_works_on_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math, ["\\boxed{2/4}"], ["0.5"]).result() == [1]


@pytest.mark.parametrize("answer", [[None], [{"a": 1}], [[]], [float("nan")], [" "], "7", []])
def test_what_is_no_answer_is_refused(answer):
    with pytest.raises(raykeep.RaykeepError, match="must be"):
        exact_match(["7"], answer)


def test_no_text_before_the_last_mark_changes_the_answer():
    pieces = "\\boxed{", "}", "{", "\\{", "#### ", "\n", "Answer:", "<answer>", "</answer>", "7 "
    pieces += "$", "**", "\\[", "<think>7</think>", "</think>", "word ", "\\"
    draw = random.Random(0)
    for _ in range(2000):
        before = "".join(draw.choices(pieces, k=draw.randrange(12)))
        last = draw.choice(["\\boxed{48}", "<answer>48</answer>", "#### 48", "Answer: 48"])
        assert final_answer(f"{before}\n{last}") == "48", before
