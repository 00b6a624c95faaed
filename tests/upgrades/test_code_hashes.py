"""An actor's code is still compared with the hash that a journal of version 6 has."""

import sys

import pytest

from raykeep.state.user_code import is_edited
from tests.state.test_code_hash import SCRIPT, hash_of

STORED = "903aa1c2c240f3af-c20abbec9b581712"


@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="that hash is of Python 3.11's bytecode"
)
@pytest.mark.parametrize(
    ("edit", "counts"),
    [(("Trains.", "Learns."), False), (("* 2", "* 9"), True), (("=4", "=9"), True)],
)
def test_only_an_edit_counts(edit, counts):
    assert is_edited(STORED, hash_of(SCRIPT.replace(*edit)), is_new_launch=True) == counts
