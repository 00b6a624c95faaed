"""Data in the shapes of other trainers: the right prompt and answer, a warning, or a refusal."""

import json

import pyarrow.parquet
import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.recipes import read_problems
from raykeep.recipes.cure.tasks import read_tasks
from tests.support.tiny_model import TASK

ASKED, REPLY = {"role": "user", "content": "6 * 7?"}, {"role": "assistant", "content": "42"}
SYSTEM = {"role": "system", "content": "Be brief."}
VERL = {"prompt": [ASKED], "reward_model": {"ground_truth": "42", "style": "rule"}, "images": None}
ALPACA = {"instruction": "Multiply.", "input": "6, 7", "output": "42", "system": "Be brief."}
SHAREGPT = [{"from": "human", "value": "6 * 7?"}, {"from": "gpt", "value": "42"}]
OF_ALPACA = "prompt=instruction answer=output"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Takes the keys of `data`, and returns both splits and the warnings."""
    monkeypatch.chdir(tmp_path)

    def read(files, keys="", *more):
        for name, rows in files.items():
            if name.endswith(".parquet"):
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
            else:
                (tmp_path / name).write_text(json.dumps(rows))
        given = [f"data.{each}" for each in [f"path={next(iter(files))}", *keys.split()]]
        config, warnings = read_config("grpo", [*given, "reward.functions=[math]", *more]), []
        return *read_problems(config, warnings.append), warnings

    return read


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
@pytest.mark.parametrize(
    ("row", "keys", "prompt", "answer"),
    [
        (VERL, "answer=reward_model.ground_truth", [ASKED], "42"),
        (VERL | {"truth": {"all": ["a", "b"]}}, "answer=Truth.all", [ASKED], ["a", "b"]),
        (VERL | {"truth": '{"is": 42}'}, "answer=truth.is", [ASKED], "42"),
        (VERL | {"a.b": 42, "a": {"b": 1}}, "answer=a.b", [ASKED], "42"),
        (VERL | {"answer": 42, "image": "python:3.11", "image_id": 3}, "", [ASKED], "42"),
        (
            ALPACA | {"history": [["1 * 1?", "1"]]},
            f"{OF_ALPACA} input=input system=system history=history",
            [
                SYSTEM,
                ASKED | {"content": "1 * 1?"},
                REPLY | {"content": "1"},
                ASKED | {"content": "Multiply.\n6, 7"},
            ],
            "42",
        ),
        (ALPACA | {"input": "", "system": None}, f"{OF_ALPACA} input=input", "Multiply.", "42"),
        ({"c": SHAREGPT}, "prompt=c answer=c.-1.value last_reply=drop", [ASKED], "42"),
        ({"prompt": [SHAREGPT[0] | {"from": " Human"}], "answer": 42}, "", [ASKED], "42"),
        ({"prompt": json.dumps(SHAREGPT[:1]), "answer": 42}, "", [ASKED], "42"),
        ({"prompt": [ASKED, REPLY], "answer": 42}, "last_reply=continue", [ASKED, REPLY], "42"),
        (
            {"prompt": [ASKED | {"content": [{"type": "text", "text": "6 * 7?"}]}], "answer": 42},
            "",
            [ASKED],
            "42",
        ),
        (
            {"prompt": json.dumps([{"content": "long " * 50, "role": "user"}]), "answer": 42},
            "",
            [ASKED | {"content": "long " * 50}],
            "42",
        ),
    ],
)
def test_the_prompt_and_the_answer(read, name, row, keys, prompt, answer):
    [problem], _, warnings = read({name: [row]}, keys)
    column = dict(each.split("=") for each in keys.split()).get("answer", "answer")
    assert (problem.prompt, problem.row.values[column], warnings) == (prompt, answer, [])


@pytest.mark.parametrize("keys", ["prompt=0.value answer=1.t", "prompt=[0].value answer=[1].t"])
def test_a_row_may_be_a_list(read, keys):
    [problem], _, _ = read({"a.json": [[SHAREGPT[0], {"t": "42"}]]}, keys)
    assert (problem.prompt, problem.row.get("1.t")) == ("6 * 7?", "42")


@pytest.mark.parametrize(
    ("row", "keys", "words"),
    [
        ({"prompt": [ASKED | {"role": "User"}], "answer": 42}, "", "role is none of system, "),
        ({"prompt": [ASKED | {"content": " "}], "answer": 42}, "", "of the user's is empty"),
        ({"prompt": "a", "answer": "Think it over. " * 20}, "", "no final answer marked"),
        ({"prompt": "a", "answer": '{"truth": 1}'}, "", "answer looks like JSON"),
    ],
)
def test_what_would_go_unnoticed_gets_one_warning(read, row, keys, words):
    *_, [warning] = read({"a.json": [row] * 3}, keys)
    assert warning.startswith("in 3 of 3 rows, first in a.json, line 1, ")
    assert words in warning


@pytest.mark.parametrize(
    ("row", "keys", "words"),
    [
        (
            VERL,
            "answer=reward_model",
            "data.answer to reward_model.ground_truth or reward_model.style",
        ),
        (VERL, "answer=reward_model.x", "only 'reward_model.ground_truth', 'reward_model.style'"),
        (VERL, "answer=prompt", "prompt must be a text, a number or a list of them"),
        (VERL | {"answer": b"\x89"}, "", "answer must be a text"),
        (VERL | {"answer": ["a", None]}, "", "answer must be a text"),
        (VERL | {"answer": "<think>42</think>"}, "", "answer has no final answer"),
        (VERL | {"images": [{"bytes": b"\x89PNG", "path": None}]}, "", "images has an image"),
        (VERL | {"Image": "photos/1.jpg"}, "", "Image has an image"),
        (VERL | {"video_url": "https://example.org/1"}, "", "video_url has an image or other"),
        ({"prompt": "<image>Count.", "images": ["000123"]}, "", "images has an image"),
        ({"prompt": [ASKED | {"content": [{"type": "image"}]}]}, "", "prompt has an image"),
        (VERL | {"answer": 1}, "input=inputs", "there is no column 'inputs'"),
        (VERL | {"input": "a"}, "input=input", "data.input adds to a text"),
        ({"prompt": [SYSTEM, ASKED], "s": "Be long."}, "system=s", "each have a system message"),
        ({"prompt": [REPLY]}, "last_reply=drop", "nothing but the assistant's reply"),
        (ALPACA | {"system": ""}, OF_ALPACA, "'input' is missing from the prompt. Set data.input="),
        (ALPACA, f"{OF_ALPACA} input=input", "Set data.system=system to add that, or data.ignore"),
        (VERL | {"answer": 1, "tools": [{"name": "add"}]}, "", "Set data.ignore=[tools]"),
        ({"prompt": [ASKED, REPLY], "answer": 42}, "", "Set data.last_reply to drop"),
        ({"prompt": [ASKED, REPLY | {"role": "Bot"}], "answer": 42}, "", "Set data.last_reply"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(read, row, keys, words):
    with pytest.raises(RaykeepError, match=r"^a\.parquet, row 1: ") as caught:
        read({"a.parquet": [row]}, keys)
    assert words in str(caught.value)


def sums(*numbers):
    return [{"prompt": f"{n} + 1?", "answer": n + 1} for n in numbers]


@pytest.mark.parametrize("path", ["[a.parquet,b.json]", "*.*", "['a.*',b.json]"])
def test_several_files_are_read_in_turn(read, path):
    train, _, _ = read({"b.json": sums(3), "a.parquet": sums(1, 2)}, f"path={path}")
    places = ["a.parquet, row 1", "a.parquet, row 2", "b.json, line 1"]
    assert [each.row.where for each in train] == places


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("[a.json,c.json]", "cannot read c.json"),
        ("c*.json", "no file matches c"),
        ("a.json,a.json", "several are written as a list"),
        ("[]", "data.path must be a file's"),
    ],
)
def test_a_file_of_several_that_is_missing_is_named(read, path, words):
    with pytest.raises(RaykeepError, match=words):
        read({"a.json": sums(1)}, f"path={path}")


def test_each_held_out_prompt_is_scored_once(read):
    files = {"a.json": sums(*range(10)) * 10, "b.json": sums(20, 20, 9, 20, 21)}
    train, held_out, _ = read(files, "", "task.held_out=2")
    assert (len(train), len({each.prompt for each in held_out}), len(held_out)) == (80, 2, 2)
    train, held_out, [warning] = read(files, "eval_path=b.json", "task.held_out=2")
    assert (len(train), [each.prompt for each in held_out]) == (90, ["20 + 1?", "9 + 1?"])
    assert "left out those 10 rows, which data.train_on_held_out=true keeps" in warning
    train, _, [warning] = read(files, "eval_path=b.json train_on_held_out=true", "task.held_out=2")
    assert (len(train), warning[:43]) == (100, "1 of 2 held-out prompts are also trained on")
    with pytest.raises(RaykeepError, match="there is no other row"):
        read(files, "eval_path=a.json")


def test_a_coding_task_without_tests_is_left_out(tmp_path):
    empty, path = TASK | {"test_input": [], "test_output": []}, tmp_path / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, [TASK, empty, TASK])))
    config, warnings = read_config("cure", [f"data.path={path}"]), []
    assert len(read_tasks(config, warnings.append)[0]) == 2
    assert warnings == [f"left out 1 of 3 tasks with no test, first {path}, line 2"]
    path.write_text(json.dumps(empty))
    with pytest.raises(RaykeepError, match="line 1: test_input is empty"):
        read_tasks(config)
