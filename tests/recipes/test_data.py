"""Data files as people save them: the same prompts, or the file, the line and the cause."""

import json
import random
import tempfile

import pytest

from raykeep import RaykeepError
from raykeep.cli.recipe import read_config
from raykeep.recipes.grpo.task import read_problems
from raykeep.recipes.tasks import problems, rows, tables
from raykeep.recipes.tasks.sampler import PromptSampler

ROWS = [{"prompt": "Is 1, or 2; café?", "answer": 7}, {"prompt": 'Say "a"\nor b', "answer": 0.5}]
LINES = "\n".join(map(json.dumps, ROWS))
CSV = 'prompt,answer\n"Is 1, or 2; café?",7\n"Say ""a""\nor b",0.5\n'


def read(path, *overrides):
    config = read_config("grpo", [f"data.path={path}", "reward.functions=[math]", *overrides])
    return read_problems(config)


def assert_clean(path):
    found = [(each.prompt, each.row.values) for each in read(path)[0]]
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
        ("a.csv", f"Sums for week 3,\nExported today, by hand\n,\n{CSV}"),
        ("a.tsv", '\tprompt\tanswer\n0\tIs 1, or 2; café?\t7\n1\t"Say ""a""\nor b"\t0.5\n'),
    ],
)
def test_a_file_reads_as_the_clean_one(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert_clean(tmp_path / name)


@pytest.mark.parametrize(
    ("prompt", "answer", "words"),
    [
        ("Total", "19.5", "label of a table's totals"),
        ("Grand total: ", "19.5", "label of a table's totals"),
        ("Total of 1 and 2?", "3", None),
        ("b", "0,5", "never taken for a decimal point"),
        ("b", "0,125", "never taken for a decimal point"),
        ("b", "-1 234,5", "never taken for a decimal point"),
        ("b", "1,000", None),
        ("b", "4, 9", None),
    ],
)
def test_a_doubtful_row_is_kept_as_it_is_and_named(tmp_path, capsys, prompt, answer, words):
    (path := tmp_path / "a.tsv").write_text(f"prompt\tanswer\na\t1\n{prompt}\t{answer}\n")
    last = read(path)[0][1]
    assert (last.prompt, last.row.values) == (prompt, {"answer": answer})
    printed = capsys.readouterr().err
    if words is None:
        assert not printed
    else:
        assert f"in 1 of 2 rows, first in {path}, line 3, " in printed
        assert words in printed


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
        ("a.csv", b"prompt,answer\ra,1\rcaf\x8e,1", "line 3: not UTF-8"),
        ("a.csv", "prompt,answer\n\ufffd,1\n".encode() + b"caf\xe9,1", "line 3: not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16")[:-1], "line 2: not UTF-8"),
        ("a.jsonl", LINES.encode("utf-16-le"), "line 1: it has a NUL byte; save it as UTF-8"),
        ("a.jsonl", LINES.encode("utf-32"), "line 1: it has a NUL byte; save it as UTF-8"),
        ("a.csv", b"prompt;answer\na;0,5", "line 2: the comma in 0,5 is ambiguous"),
        (
            "a.csv",
            b"Sums\n\nq,answer\na,1",
            "line 3: there is no column 'prompt', only 'q', 'answer'",
        ),
        ("a.csv", b"Sums\n\nq,answer\na,1", "line 1 is taken for a title"),
        ("a.csv", b"Sums\nprompt,answer\na,1\n,2", "line 4: prompt is empty"),
        ("a.csv", b"prompt,answer\na,1\nb\0,2", "line 3: it has a NUL byte"),
        ("a.csv", b"\n,\n", "has no rows"),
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
    assert (len(train), len(held_out)) == (32, 4)
    assert not any(one.prompt == other.prompt for one in train for other in held_out)
    with pytest.raises(RaykeepError, match="other rows"):
        PromptSampler(train, 0, train[1:].fingerprint).load_state_dict(
            PromptSampler(train, 0, train.fingerprint).state_dict()
        )


def test_the_hash_the_split_and_the_order_are_those_that_released_runs_have_stored(tmp_path):
    lines = [
        {
            "prompt": f"é {n % 30}" if n % 2 else [{"content": str(n % 30), "role": "user"}],
            "Answer": n / 2,
            "more": {"a": [n, None]},
        }
        | ({"rare": True} if n % 7 == 0 else {})
        for n in range(60)
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    train, _ = read(path)
    answers = [each.row.get("answer") for each in PromptSampler(train, 0).next_batch(5)]
    assert (train.fingerprint, answers) == ("a7c19d7104647091", ["29.5", "11", "14.5", "8", "22"])


@pytest.mark.parametrize("indent", [None, 1, "lines"])
def test_where_a_piece_of_the_file_ends_changes_no_row(tmp_path, monkeypatch, indent):
    draw = random.Random(0)
    values = True, None, -1.5e-7, 'a "b" \\ \n😀', [[], {"x": float("-inf")}]
    lines = [
        {"prompt": "é" * draw.randrange(1, 40), "answer": str(n), "v": draw.choice(values)}
        for n in range(60)
    ]
    is_a_list = indent != "lines"
    text = json.dumps(lines, indent=indent) if is_a_list else "\n".join(map(json.dumps, lines))
    (path := tmp_path / "a.json").write_text(text)
    whole = list(read(path, "task.held_out=0")[0])
    assert [each.row.values | {"prompt": each.prompt} for each in whole] == lines
    monkeypatch.setattr(problems, "_BATCH_BYTES", 500)
    monkeypatch.setattr(problems, "_MOST_IN_MEMORY", 1000)
    for piece in (1, 2, 3, 7, 50):
        monkeypatch.setattr(tables, "_BYTES_AT_ONCE", piece)
        found, _ = read(path, "task.held_out=0")
        assert [found[n] for n in reversed(range(60))] == whole[::-1]


@pytest.mark.parametrize("piece", [1, 2, 3, 7])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_piece_may_end_inside_a_mark_a_character_or_a_line_end(
    tmp_path, monkeypatch, encoding, piece
):
    monkeypatch.setattr(tables, "_BYTES_AT_ONCE", piece)
    (tmp_path / "a.csv").write_bytes(f"\ufeff{CSV}".replace("\n", "\r\n").encode(encoding))
    assert_clean(tmp_path / "a.csv")


def test_no_room_for_the_rows_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_text(CSV)
    monkeypatch.setattr(problems, "_MOST_IN_MEMORY", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(RaykeepError, match=r"cannot hold the rows in .*absent.*TMPDIR"):
        read(path)


@pytest.mark.parametrize("depth", [101, 900, 1_000_000])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{{"prompt": "a", "answer": 1, "more": {}}}'),
        ("a.json", "[[{}]]"),
        ("a.csv", 'prompt,answer\n"[{{""role"": {}}}]",1'),
    ],
)
def test_deep_nesting_is_refused(tmp_path, name, text, depth):
    (tmp_path / name).write_text(text.format("[" * depth + "]" * depth))
    with pytest.raises(RaykeepError, match=r"line \d: it is nested more than 100 levels"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{{"prompt": "a", "answer": 1}}\n{{"prompt": "{}", "answer": 1}}'),
        ("a.csv", "prompt,answer\n{},1"),
        ("a.csv", 'prompt,answer\n"open\n' + "b,2\n" * 1000),
    ],
    ids=["JSON", "CSV", "an open quotation"],
)
def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(rows, "MOST_BYTES", 1000)
    monkeypatch.setattr(tables, "_BYTES_AT_ONCE", 100)
    (tmp_path / name).write_text(text.format("a" * 2000))
    with pytest.raises(RaykeepError, match="line 2: the row is larger than"):
        read(tmp_path / name)
