import os

import pytest

from raykeep.errors import RaykeepError
from raykeep.store.journal import segment_path, segments
from tests.support.journals import open_journal

RECORDS = [b"first", b"", b"x" * 40, b"last"]


def filled(folder, split=None):
    journal = open_journal(folder)
    for position, record in enumerate(RECORDS):
        if position == split:
            journal.start_segment()
        journal.append(record)
    journal.close()
    return segment_path(folder, 0)


def contents(journal, start=0):
    try:
        return [record for _, record in journal.read(start)]
    finally:
        journal.close()


def test_a_tail_torn_at_any_byte_loses_only_the_torn_record(tmp_path):
    path = filled(tmp_path)
    whole = path.read_bytes()
    counts = []
    for size in range(8, len(whole) + 1):
        for first in segments(tmp_path):
            segment_path(tmp_path, first).unlink()
        path.write_bytes(whole[:size])
        journal = open_journal(tmp_path)
        counts.append(journal.position)
        journal.append(b"next")
        assert contents(journal) == [*RECORDS[: counts[-1]], b"next"]
    assert counts == [0] * 25 + [1] * 20 + [2] * 60 + [3] * 24 + [4]


def test_a_flipped_bit_is_never_taken_for_a_torn_tail(tmp_path):
    path = filled(tmp_path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        with pytest.raises(RaykeepError, match=f"{path.name} is damaged"):
            open_journal(tmp_path)


@pytest.mark.parametrize("position", range(5))
def test_a_cut_drops_what_follows_even_if_it_is_garbage(tmp_path, position):
    filled(tmp_path, split=2)
    with segment_path(tmp_path, 2).open("ab") as file:
        file.write(bytes(100))
    assert contents(open_journal(tmp_path, cut_at=position)) == RECORDS[:position]
    assert contents(open_journal(tmp_path)) == RECORDS[:position]


def test_a_cut_past_the_end_changes_nothing(tmp_path):
    filled(tmp_path, split=2)
    with pytest.raises(RaykeepError, match=r"ends at record 4.*needs 9"):
        open_journal(tmp_path, cut_at=9)
    assert segments(tmp_path) == [0, 2]


def test_a_missing_segment_is_named(tmp_path):
    os.remove(filled(tmp_path, split=2))
    assert contents(open_journal(tmp_path), 3) == RECORDS[3:]
    with pytest.raises(RaykeepError, match="record 1 is missing"):
        contents(open_journal(tmp_path), 1)


@pytest.mark.parametrize("reader_has_several_nodes", [False, True])
def test_a_zeroed_tail_is_allowed_only_of_a_writer_whose_node_could_be_lost(
    tmp_path, reader_has_several_nodes
):
    def reopened(name, several_nodes):
        (journal := open_journal(tmp_path / name, several_nodes=several_nodes)).append(b"whole")
        journal.close()
        with segment_path(tmp_path / name, 0).open("ab") as file:
            file.write(bytes(100))
        return contents(open_journal(tmp_path / name, several_nodes=reader_has_several_nodes))

    assert reopened("several", several_nodes=True) == [b"whole"]
    with pytest.raises(RaykeepError, match="is damaged"):
        reopened("one", several_nodes=False)
