"""Every byte of a base model is hashed, and a large file only once."""

import os
import time
from unittest.mock import Mock

import numpy
import pytest

from raykeep import RaykeepError
from raykeep.util import model_hash
from raykeep.util.model_hash import _is_in_memory


@pytest.fixture
def reads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(model_hash, "_LEAST_REMEMBERED", 1)
    monkeypatch.setattr(model_hash, "_SETTLED_SECONDS", 0.02)
    monkeypatch.setattr(model_hash, "_is_in_memory", Mock(return_value=False))
    monkeypatch.setattr(model_hash, "_read", reads := Mock(wraps=model_hash._read))
    return reads


@pytest.fixture
def weights(tmp_path):
    (path := tmp_path / "model/model.safetensors").parent.mkdir()
    path.write_bytes(bytes(3_000_001))
    time.sleep(0.03)
    return path


def test_a_file_is_read_once_and_its_folder_is_not_written_to(weights, reads):
    assert model_hash.file_hash(weights) == model_hash.file_hash(weights)
    assert (reads.call_count, [*weights.parent.iterdir()]) == (1, [weights])


@pytest.mark.parametrize("at", [0, 1_234_567, 3_000_000])
def test_an_edit_that_keeps_the_size_and_the_mtime_is_noticed(weights, reads, at):
    before, times = model_hash.file_hash(weights), weights.stat()
    with weights.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", at)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    time.sleep(0.03)
    assert model_hash.file_hash(weights) != before


def test_a_second_edit_through_an_open_map_is_noticed(weights, reads, monkeypatch):
    monkeypatch.setattr(model_hash, "_is_in_memory", _is_in_memory)
    mapped, found = numpy.memmap(weights), set()
    for _ in range(2):
        mapped[5] += 1
        time.sleep(0.03)
        found.add(model_hash.file_hash(weights))
    assert len(found) == 2


def test_a_file_that_has_only_just_changed_is_not_remembered(weights, reads, monkeypatch):
    monkeypatch.setattr(model_hash, "_SETTLED_SECONDS", 3600)
    assert model_hash.file_hash(weights) == model_hash.file_hash(weights)
    assert reads.call_count == 2


def test_a_cache_that_is_damaged_or_cannot_be_written_costs_only_time(weights, reads, monkeypatch):
    wanted = model_hash.file_hash(weights)
    (memo,) = weights.parent.parent.glob("cache/raykeep/hashes/*")
    memo.write_text("{")
    assert [model_hash.file_hash(weights) for _ in range(2)] == [wanted] * 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert (model_hash.file_hash(weights), reads.call_count) == (wanted, 3)


def test_a_missing_file_is_named(weights):
    with pytest.raises(RaykeepError, match=r"absent\.safetensors cannot be loaded"):
        model_hash.of_weights([weights.with_name("absent.safetensors")])


@pytest.mark.parametrize("name", ["model.safetensors", "modeling_own.py", "vocab.json"])
def test_a_folder_for_another_library_is_hashed_with_its_code(weights, name):
    before = model_hash.of_folder(str(weights.parent))
    weights.with_name(name).write_text("other")
    assert model_hash.of_folder(str(weights.parent)) != before
    assert model_hash.of_folder("an/id-on-the-hub") == {}
