"""Data files as people save them: the same prompts, or the file, the line and the cause."""

import json

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.recipes.grpo.task import read_problems
from raykeep.recipes.tasks.problems import PromptSampler, fingerprint

ROWS = [{"prompt": "Is 1, or 2; café?", "answer": 7}, {"prompt": 'Say "a"\nor b', "answer": 0.5}]
LINES = "\n".join(map(json.dumps, ROWS))
CSV = 'prompt,answer\n"Is 1, or 2; café?",7\n"Say ""a""\nor b",0.5\n'


def read(path, *overrides):
    config = read_config("grpo", [f"data.path={path}", "reward.functions=[math]", *overrides])
    return read_problems(config)


def assert_clean(path):
    problems, _ = read(path)
    found = [(each.prompt, each.row.values) for each in problems]
    assert found == [(row["prompt"], {"answer": str(row["answer"])}) for row in ROWS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", f"\n{LINES}\n\n".replace("\n", "\r\n\r\n")),
        ("a.json", LINES.replace("prompt", "Prompt").replace("7", "7.0")),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.csv", CSV),
        ("a.csv", f"\n{CSV},\n\n".replace("\n", "\r\n")),
        ("a.csv", 'sep=;\nPROMPT ; Answer;\n"Is 1, or 2; café?";7;\n"Say ""a""\nor b";0.5;\n'),
        ("a.tsv", '\tprompt\tanswer\n0\tIs 1, or 2; café?\t7\n1\t"Say ""a""\nor b"\t0.5\n'),
    ],
)
def test_a_file_reads_as_the_clean_one(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert_clean(tmp_path / name)


def test_parquet_and_datasets_read_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import datasets

    table = datasets.Dataset.from_list([ROWS[0] | {"answer": 7.0}, ROWS[1]])
    table.to_parquet(tmp_path / "repository/train.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    for name in ("repository/train.parquet", "repository", "saved"):
        assert_clean(tmp_path / name)
    with pytest.raises(RaykeepError, match="no split 'test', only train"):
        read(tmp_path / "saved", "data.eval_split=test")


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl", b'{"prompt": "a", "answer": 1}\n\n{"prompt": }', "line 3: not JSON"),
        ("a.jsonl", b'{"prompt": "a", "answer": 1}\n{"prompt": "b"}', "line 2: there is no column"),
        ("a.jsonl", b'{"prompt": "a", "answer": NaN}', "line 1: answer is empty"),
        ("a.jsonl", b'{"prompt": [{"role": "user"}], "answer": 1}', "needs a role and a text"),
        ("a.json", b'[{"prompt": "a", "answer": 1},\n"b"]', "line 2: a row must be an object"),
        ("a.json", b'[{"prompt": "a", "answer": 1},', "not JSON"),
        ("a.json", b"[]", "has no rows"),
        ("a.csv", b"question,answer\na,1", "line 1: there is no column 'prompt', only 'question'"),
        ("a.csv", b"prompt,answer\na,1\n\nb, or c,2", "line 4: it has 3 values for 2 columns"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2', "line 2: a quotation mark"),
        ("a.csv", b"prompt,answer\n ,1", "line 2: prompt is empty"),
        ("a.csv", b"prompt,answer,Answer\na,1,2", "two columns are named 'answer'"),
        ("a.csv", b"prompt,answer\ncaf\xe9,1", "line 2: not UTF-8"),
        ("a.csv", b"prompt;answer\na;0,5", "line 2: the comma in 0,5 is ambiguous"),
        ("a.parquet", b"prompt", "not a Parquet file"),
        ("a.xlsx", b"PK", "must be a .jsonl"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RaykeepError) as caught:
        read(tmp_path / name)
    assert str(caught.value).startswith(str(tmp_path / name))
    assert words in str(caught.value)


def test_a_held_out_prompt_is_never_trained_on_and_other_rows_refuse_a_resume(tmp_path):
    chats = [[{"role": "user", "content": str(n % 20)}] for n in range(40)]
    (path := tmp_path / "a.json").write_text(
        json.dumps([{"prompt": c, "answer": 1} for c in chats])
    )
    train, held_out = read(path)
    assert (len(train), len(held_out)) == (32, 8)
    assert not any(one.prompt == other.prompt for one in train for other in held_out)
    with pytest.raises(RaykeepError, match="other rows"):
        PromptSampler(train, 0, fingerprint(train[1:])).load_state_dict(
            PromptSampler(train, 0, fingerprint(train)).state_dict()
        )
