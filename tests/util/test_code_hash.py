"""The hash of compiled code follows what it does, and not how it is written."""

import pytest

from raykeep.util.code_hash import hash_of

CODE = """
class Judge:
    def score(self, text, answer, *, scale=1):
        try:
            found = [int(each) for each in text if each in {"1", "2"} and each != answer]
            check(found, strict=True)
        except ValueError:
            return None
        while found and scale:
            found.pop()
        return len(found) - scale
"""


def hashed(text):
    return hash_of((compile(text, "", "exec"),))


@pytest.mark.parametrize(
    "edit",
    [
        ("\nclass", '"""A module."""\n\n\n# a comment\nclass'),
        ("Judge:", 'Judge:\n    """A class."""'),
        ("=1):", '=1):\n        """A method."""'),
        (" and each", "\n and each"),
        (" for each", "\n for each"),
        ("found, strict=True", "\nfound,\nstrict=True,\n"),
        ("return None", "pass\n            return None"),
        ("found", "numbers"),
    ],
)
def test_how_it_is_written_does_not_count(edit):
    assert edit[0] in CODE
    assert hashed(CODE.replace(*edit)) == hashed(CODE)


@pytest.mark.parametrize(
    "edit",
    [
        ("=1)", "=1.0)"),
        ("=1)", "=True)"),
        ('"2"', '"3"'),
        ("!=", "=="),
        (" and each", " or each"),
        ("while", "if"),
        ("int(", "float("),
        (".pop", ".clear"),
        ("strict", "loose"),
        ("answer", "target"),
        ("*, ", ""),
        ("*, ", "*rest, "),
        ("def ", "async def "),
        ("len(found) - scale", "scale - len(found)"),
        ("        return len", "            return len"),
        ("        try:\n", "        check()\n        try:\n"),
    ],
)
def test_what_it_does_counts(edit):
    assert hashed(CODE.replace(*edit)) != hashed(CODE)


def test_a_call_that_moves_out_of_a_try_counts():
    inside, outside = "try:\n a()\n b()\nexcept E:\n c()", "a()\ntry:\n b()\nexcept E:\n c()"
    assert hashed(inside) != hashed(outside)


def test_a_loop_of_nothing_but_jumps_has_a_hash():
    assert hashed("while True:\n pass") != hashed("pass")
