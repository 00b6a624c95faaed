"""A prompt reaches the model whole: with its choices, facts and spaces, and in one template."""

import json

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.history.settings import Settings, flat
from raykeep.recipes import read_problems
from raykeep.recipes.cure.tasks import read_tasks
from tests.support.tiny_model import SUMS, TASK, write_tiny_model

LETTERED = "Which?\nA. four\nB. five"


def config_of(*overrides):
    return read_config("grpo", ["reward.functions=[math]", "task.held_out=0", *overrides])


@pytest.fixture
def read(tmp_path):
    def read(rows, keys="", warn=pytest.fail):
        path = tmp_path / ("a.csv" if isinstance(rows, str) else "a.json")
        path.write_text(rows if isinstance(rows, str) else json.dumps(rows))
        config = config_of(f"data.path={path}", *(f"data.{each}" for each in keys.split()))
        return read_problems(config, warn)[0]

    return read


@pytest.mark.parametrize(
    ("columns", "key", "prompt"),
    [
        ({"options": ["A) four", "B) five"]}, "choices=options", "Which?\nA) four\nB) five"),
        ({"Choices": ["four", "five"]}, "choices=Choices", LETTERED),
        ({"choices": '["four", "five"]'}, "choices=choices", LETTERED),
        ({"choices": {"label": ["A", "B"], "text": ["four", "five"]}}, "choices=choices", LETTERED),
        ({"options": "A) four B) five"}, "choices=options", "Which?\nA) four B) five"),
        ({"picks": {"A": "four", "B": "five"}}, "choices=picks", LETTERED),
        ({"more": {"picks": [{"text": "four"}, {"text": "five"}]}}, "choices=more.picks", LETTERED),
        ({"A": "four", "B": "five", "C": None}, "choices=[A,B,C]", LETTERED),
        ({"passage": "Some facts."}, "context=passage", "Some facts.\nWhich?"),
    ],
)
def test_a_column_that_belongs_in_the_prompt_is_asked_for(read, columns, key, prompt):
    rows = [{"prompt": "Which?", "answer": "B"} | columns]
    with pytest.raises(RaykeepError, match="missing from the prompt") as caught:
        read(rows)
    assert f"Set data.{key} to add that" in str(caught.value)
    assert read(rows, key)[0].prompt == prompt
    assert read(rows, f"ignore={key.partition('=')[2]}")[0].prompt == "Which?"


def test_choices_go_into_the_users_last_message(read):
    row = {"prompt": [{"role": "user", "content": "Which?"}], "options": ["four", "five"]}
    [problem] = read([row | {"answer": "B"}], "choices=options")
    assert problem.prompt == [{"role": "user", "content": LETTERED}]


def test_choices_are_labelled_as_the_answers_count(read):
    rows = [{"prompt": "Which?", "choices": ["four", "five"], "answer": 1}]
    with pytest.raises(RaykeepError, match=r"Set data\.first_label to 0 or 1"):
        read(rows, "choices=choices")
    assert read(rows, "choices=choices first_label=0")[0].prompt == "Which?\n0. four\n1. five"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": LETTERED, "options": ["four", "five"], "answer": "B", "tags": ["x", "y"]},
        {"prompt": "Two and three?", "a": 2, "b": 3, "answer": 5, "context": None, "input": ""},
    ],
)
def test_a_prompt_that_lacks_nothing_is_taken(read, row):
    assert read([row])[0].prompt == row["prompt"]


def test_one_prompt_with_several_answers_names_the_column_that_differs(read):
    rows = [{"id": n, "told": f"{n} and 3.", "prompt": "Sum?", "answer": n + 3} for n in range(4)]
    with pytest.raises(RaykeepError, match="another answer, so the column 'told' is missing"):
        read(rows)
    assert read(rows, "context=told")[1].prompt == "1 and 3.\nSum?"
    read(rows, "ignore=told", (warnings := []).append)
    assert warnings[0].startswith("in 3 of 4 rows")


def test_several_solutions_with_one_final_answer_agree(read):
    assert len(read([{"prompt": "Sum?", "answer": f"{n}. #### 7", "by": n} for n in "ab"])) == 2


@pytest.mark.parametrize(
    ("text", "prompt", "answer"),
    [
        ('prompt,answer\n"  a ""b"",\n  c "," 7"\n', '  a "b",\n  c ', " 7"),
        ("answer,prompt\n 7 ,  a b \n", "  a b ", "7"),
        ('answer, prompt\n7, "  a "\n', "  a ", "7"),
        ("answer, prompt\n7, a b \n", "a b", "7"),  # the header shows that cells are padded
    ],
)
def test_a_table_keeps_a_prompts_own_spaces(read, text, prompt, answer):
    [problem] = read(text)
    assert (problem.prompt, problem.row.get("answer")) == (prompt, answer)


def test_a_coding_task_keeps_its_indentation(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(TASK | {"question": "\n  x\n  y\n"}))
    [task], _ = read_tasks(read_config("cure", [f"data.path={path}"]))
    assert task.prompt[0]["content"].startswith("  x\n  y\n\nExample")


def test_an_earlier_run_can_have_the_rows_that_it_had(read):
    """The hash is the one that release 0282e6c stores for this file."""
    table = 'prompt,options,answer\n" a ","[""b"", ""c""]",A\n'
    assert read(table, "strip=true ignore=options").fingerprint == "bdad89d4e137fbb7"


def test_keys_that_only_lift_a_refusal_are_no_change_of_settings():
    new = "data.templated", "reward.completions"
    stored = {k: v for k, v in flat(config_of().fixed_settings()).items() if k not in new}

    def resume(*keys):
        config = config_of(*keys)
        Settings.of(config.fixed_settings(), config.defaults(), False).require_allowed("", stored)

    resume("data.ignore=[a]", "data.strip=true", "data.train_on_held_out=true")
    resume("data.templated=false", "data.last_reply=continue")
    for key in "data.templated=true", "reward.completions=text":
        with pytest.raises(RaykeepError, match="another config"):
            resume(key)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from tokenizers.processors import TemplateProcessing

    from raykeep.recipes import Pretrained
    from raykeep.recipes.roles.encoding import PromptEncoder

    template = "<end> {% for m in messages if m.role == 'user' %}{{ m.content }} {% endfor %}?"
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), SUMS, template=template)

    def encoder(*keys):
        """Its tokenizer puts `<end>` before a text, as many put their BOS."""
        made = PromptEncoder(config_of(*keys), Pretrained.find(str(folder)))
        made.tokenizer.bos_token = "<end>"
        first = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
        made.tokenizer.backend_tokenizer.post_processor = first
        return lambda prompt: made.tokenizer.decode(made.checked(prompt))

    return encoder


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    ["<end> 1 ?", "<|im_start|>user\n1", "[INST] 1 [/INST]", "User: 1\nAssistant: So\n<think>"],
)
def test_a_prompt_in_a_template_is_refused(encoder, text):
    for prompt in text, [{"role": "user", "content": text}]:
        with pytest.raises(RaykeepError, match="in a chat template already"):
            encoder()(prompt)


@pytest.mark.slow
def test_the_key_says_whether_it_is_templated(encoder):
    assert encoder("data.templated=true")([{"role": "user", "content": "<end> 1 ?"}]) == "<end> 1 ?"
    assert encoder("data.templated=false")("<end> 1 ?") == "<end> <end> 1 ? ?"
    with pytest.raises(RaykeepError, match="in a chat template already"):
        encoder("data.chat=false")("<end> 1 ?")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["data.chat=false"]])
def test_a_message_that_the_model_would_not_see_is_refused(encoder, keys):
    with pytest.raises(RaykeepError, match=r"data\.ignore=\[system\]"):
        encoder("task.system=Hurry", *keys)("1")
    assert encoder("task.system=Hurry", "data.ignore=[system]", *keys)("1").startswith("<end> 1")
