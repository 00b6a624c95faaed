from raykeep.util import jsonl


def test_a_torn_line_spoils_no_later_row(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"step": 0}\n{"st')
    size = jsonl.append(path, [{"step": 1}, {"step": 2}])
    assert path.read_text() == '{"step": 0}\n{"st\n{"step": 1}\n{"step": 2}\n'
    assert size == path.stat().st_size


def test_truncating_drops_later_rows_and_never_pads(tmp_path):
    size = jsonl.append(path := tmp_path / "a.jsonl", [{"step": 0}], sync=True)
    jsonl.append(path, [{"step": 1}])
    for each in (size, 1000):
        jsonl.truncate(path, each)
        assert path.read_text() == '{"step": 0}\n'
