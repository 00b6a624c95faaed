"""Which samples of a call make a hang, and whose it is."""

import pytest

from raykeep.rules.hangs import find_hang
from raykeep.store.nodes import ProcessSample


def sighting(**fields):
    call = {"call": "c/1", "doing": "in train", "seconds": 100.0, "usual_seconds": 1.0}
    return ProcessSample("w", 1, 0, 1, **call | fields)


@pytest.mark.parametrize(
    ("seen", "limit", "tries", "restart"),
    [
        (sighting(seconds=9), None, 0, None),
        (sighting(usual_seconds=None, still_seconds=100), None, 0, None),
        (sighting(call=None, seconds=0), 5, 0, None),
        (sighting(), None, 0, False),
        (sighting(still_seconds=99), None, 0, True),
        (sighting(still_seconds=99), None, 1, False),
        (sighting(usual_seconds=None), 50, 0, True),
        (sighting(call=None, stopped_seconds=15), None, 0, True),
    ],
)
def test_only_a_limit_or_stillness_ends_a_call(seen, limit, tries, restart):
    hang = find_hang({"a": seen}, limit, 1e9, tries)
    assert (hang and hang.restart) == restart


def test_a_rank_is_not_ended_for_waiting_on_a_peer_that_works_or_recovers():
    waiting = sighting(still_seconds=99, collectives=8)
    seen = {"g/0": waiting, "g/1": sighting(collectives=7), "g/2": waiting}
    hang = find_hang(seen, None, 1e9, 0)
    assert (hang.actor, hang.restart) == ("g/1", False)
    assert hang.evidence[-1] == "2 ranks wait in collective 8 for g/1, which has begun 7"
    assert find_hang(seen, 50, 0.0, 0) is None


def spinning(**fields):
    stalled = {"seconds": 200, "stalled_seconds": 150, "collectives": 8, "in_collectives": True}
    return sighting(**stalled | {"is_busy": True} | fields)


@pytest.mark.parametrize(
    ("peer", "restart"),
    [
        (spinning(), True),
        (spinning(collectives=7), True),
        (spinning(collectives=7, is_busy=False, still_seconds=150), True),
        (spinning(collectives=7, call=None, seconds=0), True),
        (spinning(collectives=9, is_busy=False), True),  # it polls, with sleeps
        (spinning(collectives=7, is_busy=False), False),  # it waits for a task or a socket
        (spinning(is_busy=False), False),
        (spinning(collectives=7, stalled_seconds=2), False),  # it works
        (spinning(call=None, seconds=0), False),  # the first goes on alone after the collectives
    ],
)
def test_ranks_that_spin_are_ended_unless_one_has_a_reason_to_be_late(peer, restart):
    seen = {"g/0": spinning(), "g/1": peer}
    assert find_hang(seen, None, 1e9, 0).restart == restart
    assert not find_hang(seen, None, 1e9, 1).restart
    assert not find_hang(seen, None, 1e9, 0, unseen=["g/2"]).restart
    assert find_hang(seen, 100, 1e9, 0, unseen=["g/2"]).restart


def test_a_long_kernel_outside_any_collective_is_left_alone():
    alone = spinning(in_collectives=False)
    assert not find_hang({"g/0": alone, "g/1": alone}, None, 1e9, 0).restart
    assert not find_hang({"a": spinning()}, None, 1e9, 0).restart
