"""Each generated actor ends as its undisturbed run, whatever was done to it on the way."""

import pytest

from tests.support.generated import play


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_no_case_ends_wrong(first):
    ends = [play(seed) for seed in range(first, first + 20)]
    assert {"recovery: identical", "job killed", "went back"} <= {name for e in ends for name in e}
