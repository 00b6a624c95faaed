"""When a job without progress has hung, and who is blamed."""

from dataclasses import replace

import pytest

from raykeep.rules.stalls import Job, Pace, Role, find_stalls
from raykeep.rules.stillness import NewCalls
from raykeep.store.nodes import ProcessSample, Wait, WaitsFor
from raykeep.timeouts import DEFAULT

THREAD, AWAITABLE, RAY = WaitsFor.THREAD, WaitsFor.AWAITABLE, WaitsFor.RAY


def actor(
    name,
    waits_for=THREAD,
    *,
    usual=0.1,
    works=False,
    overtaken=False,
    place="f",
    python=True,
    **role,
):
    """Return a function that makes the role, for a call that has waited for so many seconds."""

    def after(seconds):
        wait = Wait("call", "score", waits_for, seconds, usual, overtaken, place, "", python)
        sample = ProcessSample("", 0, 0, 0, idle_seconds=0 if works else seconds, wait=wait)
        return Role({name: sample}, **role)

    return after


def verdict(*actors, steps_go_on=False, **job):
    """Return after how many seconds there is a verdict, and on whom."""
    job = {"working": [], "usual": 2.0, "longest_step": 2.0} | job
    for seconds in range(10, 60_000, 10):
        now = Job([each(seconds) for each in actors], 0 if steps_go_on else seconds, **job)
        now = now if steps_go_on else replace(now, longest_step=seconds)
        if stalls := find_stalls(now, DEFAULT):
            return seconds, *(each.actor for each in stalls)
    return None


@pytest.mark.parametrize(
    ("job", "seconds"),
    [
        ({}, 60),
        ({"usual": 300.0}, 1200),
        ({"usual": None}, 120),
        ({"working": ["driver"]}, 60),
        ({"retried": {("reward", "call"): 60.0}}, 240),
        ({"retried": {("reward", "another call"): 60.0}}, 60),
        ({"tries": 2}, 960),
        ({"is_recovering": True}, 3600),
    ],
)
def test_the_end_of_the_chain_is_blamed(job, seconds):
    chain = actor("agent", RAY), actor("reward"), actor("paused", WaitsFor.LATER_CALL)
    assert verdict(*chain, **job) == (seconds, "reward")


def test_actors_that_are_stuck_at_the_same_line_are_restarted_together():
    others = actor("engine", WaitsFor.SIGNAL, place="g"), actor("a"), actor("b")
    assert verdict(*others) == (60, "a", "b")


@pytest.mark.parametrize(
    ("call", "seconds"),
    [
        (actor("a", works=True), 120),
        (actor("a", WaitsFor.GIL, usual=None, works=True), 120),
        (actor("a", usual=100.0), 400),
        (actor("a", usual=None), 120),
        (actor("a", usual=None, works=True), 3600),
        (actor("a", works=True, is_large=True), 3600),
        (actor("a", works=True, python=False), 3600),
        (actor("a", works=True, python=False, is_server=True), 120),
        (actor("a", own_timeout=900), 900),
    ],
)
def test_a_call_that_may_be_right_gets_longer(call, seconds):
    assert verdict(call) == (seconds, "a")


def test_a_request_that_awaits_is_spared_while_another_actor_works():
    saving = actor("policy", usual=None, works=True, is_large=True)
    assert verdict(actor("engine", AWAITABLE), saving)[0] == 3600


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({}, (120, None)),
        ({"usual": None}, (480, None)),
        ({"working": ["driver"]}, (3600, None)),
        ({"working": ["driver"], "usual": None}, (14_400, None)),
        ({"driver_timeout": 600}, (1200, None)),
        ({"tries": 1}, (480, None)),
        ({"is_driver_waiting": False}, None),
    ],
)
def test_with_no_actor_to_blame_the_launch_ends(job, expected):
    assert verdict(actor("agent", RAY), actor("queue", WaitsFor.LATER_CALL), **job) == expected


@pytest.mark.parametrize(
    ("call", "longest_step", "expected"),
    [
        (actor("a", AWAITABLE, overtaken=True), 2.0, (120, "a")),
        (actor("a", AWAITABLE, overtaken=True), 100.0, (2000, "a")),
        (actor("a"), 2.0, (120, "a")),
        (actor("paused", AWAITABLE), 2.0, None),
        (actor("evaluator", works=True, python=False), 2.0, None),
        (actor("producer", usual=None), 2.0, None),
    ],
)
def test_a_request_that_the_steps_leave_behind(call, longest_step, expected):
    assert verdict(call, steps_go_on=True, longest_step=longest_step) == expected


def test_a_group_is_blamed_through_the_rank_that_is_behind():
    def group(seconds, waits_for=THREAD):
        (sample,) = actor("")(seconds).ranks.values()
        late = replace(sample, collectives=4, wait=replace(sample.wait, waits_for=waits_for))
        return Role({"g/0": replace(sample, collectives=5), "g/1": late}, is_large=True)

    assert verdict(group) == (60, "g/1")
    assert verdict(lambda seconds: group(seconds, RAY)) == (120, None)


def test_the_pace_takes_in_a_lull_that_has_ended_but_no_hang_and_no_single_long_step():
    pace = Pace([], most=900)
    assert pace.usual is None
    for seconds in (2, 5000, 2):
        pace.add_step(seconds)
    pace.add_reading(60)
    pace.on_hang()
    pace.add_reading(0)
    assert pace.usual == 2
    pace.add_reading(100)
    pace.add_reading(0)
    assert pace.usual == 100
    assert [Pace([2, 2, longest], most=900).usual for longest in (100, 5000)] == [100, 900]


def test_a_poll_repeats_its_arguments():
    calls = NewCalls()
    made = [("a", 1), ("a", 2), ("b", 1), ("a", 1), ("a", None), ("a", None)]
    assert [calls.is_new(*each) for each in made] == [True, True, True, False, True, True]


def test_a_long_answer_in_the_first_validation_is_no_hang():
    engine = actor("engine", AWAITABLE, usual=20.0, works=True, is_server=True)
    assert verdict(engine, usual=None) == (4 * 3600, "engine")
