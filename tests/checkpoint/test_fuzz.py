"""Whatever is in a manifest or a journal, a reader gives the data or one of raykeep's errors."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raykeep import RaykeepError, checkpoint
from raykeep.checkpoint import manifest
from raykeep.store.journal import segment_path
from tests.support.journals import open_journal
from tests.support.states import assert_same

fuzz = settings(derandomize=True, deadline=None, max_examples=400, database=None)
FLAT = torch.arange(12.0)
STATE = {"m": {"w": FLAT.view(3, 4), "v": FLAT[2:]}, "rest": [1.5, (torch.ones(2), {3: None})]}


@st.composite
def mangled(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([0, 1, 8, 10**6]))] = draw(st.binary(max_size=9))
    return bytes(data)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz")
    checkpoint.save(STATE, path)
    return path, (path / manifest.NAME).read_bytes()


@fuzz
@given(st.data())
def test_a_manifest_with_mangled_bytes_never_gives_wrong_data(saved, data):
    path, whole = saved
    (path / manifest.NAME).write_bytes(data.draw(mangled(whole)))
    try:
        state = checkpoint.load({}, path)
    except checkpoint.CheckpointError:
        return
    assert_same(state, STATE)


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


odd_values = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**40,
        2**70,
        1.5,
        "",
        "..",
        "../x",
        "m.w",
        "float64",
        "\0",
        [],
        {},
        [[]],
        [0],
        [-1, 2],
        [2**61, 2**61],
        {"tensor": "absent"},
        {"object": "m.w"},
    ]
)


@fuzz
@given(st.data())
def test_a_manifest_with_a_sound_checksum_and_unsound_contents_is_refused_cleanly(saved, data):
    path, whole = saved
    body = json.loads(whole)["body"]
    every = list(places(body))
    holder, key = every[data.draw(st.integers(0, len(every) - 1))]
    if data.draw(st.booleans()):
        holder[key] = data.draw(odd_values)
    else:
        del holder[key]
    text = json.dumps(body).encode()
    head = {"format": "raykeep-checkpoint", "version": 1, "checksum": manifest.checksum(text)}
    (path / manifest.NAME).write_bytes(json.dumps(head)[:-1].encode() + b',\n"body":' + text + b"}")
    for read in (lambda: checkpoint.load({}, path), lambda: checkpoint.StagedReader(path)):
        try:
            read()
        except checkpoint.CheckpointError as error:
            assert str(path) in str(error)  # noqa: PT017


@fuzz
@given(st.lists(st.binary(max_size=30), min_size=1, max_size=5), st.data())
def test_a_mangled_journal_gives_a_prefix_of_its_records_or_an_error(saved, records, data):
    folder = saved[0] / "journal"
    shutil.rmtree(folder, ignore_errors=True)
    journal = open_journal(folder)
    for record in records:
        journal.append(record)
    journal.close()
    segment = segment_path(folder, 0)
    segment.write_bytes(data.draw(mangled(segment.read_bytes())))
    try:
        journal = open_journal(folder)
    except RaykeepError:
        return
    found = [record for _, record in journal.read(0)]
    journal.close()
    assert found == records[: len(found)]
