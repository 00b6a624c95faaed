from raykeep.replay.records import Record


def test_a_setup_call_inside_an_older_record_gets_the_fields_that_it_lacks(tmp_path):
    older = Record("call", seconds=2.0)
    del older.drawn, older.answers
    data = Record("note", setups={1.0: older}).encode(str)
    assert Record.decode(data, tmp_path).setups == {1.0: Record("call", seconds=2.0)}
