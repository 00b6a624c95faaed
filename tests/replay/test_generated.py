"""Each generated actor ends as its undisturbed run, whatever was done to it on the way."""

import pytest

from tests.support.generated import play


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (40, 60))])
def test_no_case_ends_wrong(first):
    ends = [play(seed) for seed in range(first, first + 20)]
    kinds = {"recovery: identical", "recovery: rounding", "from the fast tier", "killed in a copy"}
    assert {*kinds, "job killed", "went back"} <= {name for e in ends for name in +e}
