import pickle

import pytest

from raykeep.state.user_code import code_hash

SCRIPT = '''
import functools, time
BEGAN = time.time()

def logged(method):
    @functools.wraps(method)
    def wrapper(self, *args):
        return method(self, *args)
    return wrapper

def loss(x):
    return x * 2

def unrelated():
    return 5

class Base:
    limit = 7
    def helper(self):
        return [each + 3 for each in {"a", "b"}]

class Actor(Base):
    @logged
    def train(self, scale=4):
        """Trains."""
        self.weight += loss(1) + BEGAN  # a comment
'''


def hash_of(script):
    exec(script, namespace := {"__name__": "__main__"})
    return code_hash(namespace["Actor"])


@pytest.mark.parametrize(
    "edit",
    [
        ("loss(1)", "loss(9)"),
        ("+=", "-="),
        ("* 2", "* 9"),
        ("+ 3", "+ 9"),
        ("=4", "=9"),
        ("= 7", "= 9"),
        ("scale=4", "factor=4"),
    ],
)
def test_an_edit_of_what_the_actor_runs_changes_it(edit):
    assert hash_of(SCRIPT.replace(*edit)) != hash_of(SCRIPT)


@pytest.mark.parametrize(
    "edit",
    [
        ("a comment", "another"),
        ("Trains.", "Learns."),
        ("def helper(self):", 'def helper(self):\n        "Helps."'),
        ("*args):", '*args):\n        "Wraps."'),
        ("class ", "\n\nclass "),
        ("return 5", "return 9"),
    ],
)
def test_any_other_edit_does_not(edit):
    assert hash_of(SCRIPT.replace(*edit)) == hash_of(SCRIPT)


def test_it_is_stored_as_plain_text():
    stored = pickle.loads(pickle.dumps(hash_of(SCRIPT)))
    assert (type(stored), stored) == (str, hash_of(SCRIPT))
