"""A secret in a stored pickle is a reference to its name."""

import pickle

import pytest

from raykeep.errors import Refused
from raykeep.redaction import known
from raykeep.state import fingerprint
from raykeep.util import secret_references
from raykeep.util.secret_references import referring, resolved

OLD = "made-up-Key-0001"


def nest(key):
    """As in a checkpoint: a pickle of pickles and fingerprints, long enough for several frames."""
    state = {"key": key, "header": f"Bearer {key} ü", "raw": key.encode(), "pad": "x" * 70_000}
    inner = pickle.dumps(state, protocol=5)
    return state, bytearray(inner), fingerprint.of_value("client", {"headers": [key, 1]})


@pytest.mark.parametrize("new", [OLD, "made-up-Key-0002", "short", "a-longer-Key-" * 30])
def test_it_comes_back_with_todays_value_of_any_length(new):
    known.learn({"JUDGE_API_KEY": OLD})
    stored = referring(pickle.dumps(nest(OLD), protocol=5))
    assert OLD.encode() not in stored
    known.learn({"JUDGE_API_KEY": new})
    state, inner, sample = pickle.loads(resolved(stored))
    assert (state, pickle.loads(inner), sample) == (nest(new)[0], nest(new)[0], nest(new)[2])


def test_one_that_is_no_longer_given_is_refused_by_name(monkeypatch):
    known.learn({"JUDGE_API_KEY": OLD}, {"judge": {"token": OLD}})
    stored = referring(pickle.dumps(OLD))
    monkeypatch.setattr(known, "_named", {})
    with pytest.raises(Refused, match=r"judge\.token or JUDGE_API_KEY"):
        resolved(stored)
    known.learn({"JUDGE_API_KEY": OLD})
    assert pickle.loads(resolved(stored)) == OLD


def test_another_length_is_refused_within_data_of_an_unknown_form():
    known.learn({"JUDGE_API_KEY": OLD})
    stored = referring(pickle.dumps(b"\x0a\x10" + OLD.encode()))
    known.learn({"JUDGE_API_KEY": OLD + "0"})
    with pytest.raises(Refused, match="JUDGE_API_KEY within binary data"):
        resolved(stored)


def test_a_password_that_data_may_hold_by_chance_is_never_replaced():
    known.learn({"DB_PASSWORD": "postgres", "PIN_PASSWORD": "12345678"})
    assert referring(data := pickle.dumps(["postgres", "12345678"])) == data


def test_a_token_that_is_only_an_argument_is_known_by_its_shape():
    old, new = (f"hf_MadeUpMadeUpMadeUpMadeUp000{n}" for n in (1, 2))
    secret_references.learn_from_arguments(pickle.dumps((old,)))
    assert old.encode() not in (stored := referring(pickle.dumps(old)))
    secret_references.learn_from_arguments(pickle.dumps((new,)))
    assert pickle.loads(resolved(stored)) == new
