"""A mirror's pieces and requests follow the budget, and any budget reads any mirror."""

import os

import pyarrow
import pytest

from raykeep.mirror import layout
from raykeep.mirror.address import Address
from raykeep.mirror.download import _Fetcher
from raykeep.mirror.store import Store
from tests.support.counting_s3 import counting_s3

MIB = 1 << 20


@pytest.mark.parametrize(
    ("budget", "piece", "threads"),
    [(1, 0.25, 1), (64, 8, 2), (256, 8, 10), (1000, 32, 10), (4096, 128, 10), (65536, 128, 32)],
)
def test_a_larger_budget_buys_threads_and_then_larger_pieces(budget, piece, threads):
    size = layout.piece_size(budget * MIB)
    assert (size / MIB, layout.threads(budget * MIB, size)) == (piece, threads)
    assert 3 * piece * threads <= budget


@pytest.fixture
def s3(run_dir, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with counting_s3() as (uri, requests):
        yield Store(Address.of(uri, run_dir)), requests


@pytest.mark.parametrize(("budget", "reads"), [(64, 1), (4, 8)])
def test_a_piece_takes_as_few_requests_as_the_budget_allows(s3, tmp_path, budget, reads):
    (store, requests), data = s3, os.urandom(8 * MIB)
    store.put(f"pieces/{layout.checksum(data)}", data)
    assert requests.total() == (1 if pyarrow.cpp_version_info >= (23,) else 3)
    _Fetcher(store, budget * MIB)._write(
        tmp_path / "file", [(layout.checksum(data), len(data))] * 2
    )
    assert requests["GET"] == 2 * reads
    assert (tmp_path / "file").read_bytes() == 2 * data
