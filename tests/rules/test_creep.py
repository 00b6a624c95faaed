import math
import random

import pytest

from raykeep.rules.creep import MIB, Action, Trend, action_for, growth_of

SHAPES = {
    "noise": lambda step: random.Random(step).uniform(0, 200),
    "a warm-up that slows": lambda step: 3000 * (1 - math.exp(-step / 3)),
    "a cache that fills": lambda step: 20 * min(step, 40),
    "a sawtooth": lambda step: 30 * (step % 25),
    "jumps": lambda step: 900 * (step > 10) + 900 * (step > 200),
    "a leak that ends with the run": lambda step: 2 * step,
}


def actions(mib_at, steps=500, limit=8000):
    series = [int((1000 + mib_at(step)) * MIB) for step in range(steps)]
    for step in range(1, steps):
        if growth := growth_of(series[: step + 1]):
            room = limit * MIB - series[step]
            if (action := action_for(growth, room, growth.rate, steps - step)) is not Action.WATCH:
                yield step, action, step + room / growth.rate


@pytest.mark.parametrize("shape", SHAPES)
def test_what_is_no_threat_raises_no_alarm(shape):
    assert list(actions(SHAPES[shape])) == []


@pytest.mark.parametrize("shape", ["noise", "a warm-up that slows", "a sawtooth"])
def test_a_leak_under_any_of_them_is_forecast_and_met_in_time(shape):
    def mib_at(step):
        return SHAPES[shape](step) + 50 * max(step - 100, 0)

    full = next(step for step in range(500) if 1000 + mib_at(step) > 8000)
    found = list(actions(mib_at))
    warned = next(step for step, action, _ in found if action is Action.WARN)
    step, _, forecast = next(each for each in found if each[1] is Action.RESTART)
    assert 100 < warned < step < full - 4
    assert forecast == pytest.approx(full, abs=20)


def test_a_leak_is_seen_below_an_earlier_high_that_was_given_back():
    found = actions(lambda step: 5000 * (step < 60) + 30 * max(step - 300, 0), steps=600)
    assert next(step for step, _, _ in found) <= 320


def rates_after_a_leak(*mibs):
    """Return the rate after each of these sizes, which follow 30 steps that rose to 300 MiB."""
    trend, rates = Trend(10 * MIB * step for step in range(30)), []
    for mib in (300, *mibs):
        trend.add(mib * MIB)
        rates.append(trend.growth and round(trend.growth.rate / MIB))
    return rates[1:]


def test_growth_is_held_through_a_spike():
    assert rates_after_a_leak(2000, 2000, 330) == [10, 10, 10]


def test_growth_that_has_stopped_is_forgotten():
    assert rates_after_a_leak(*[300] * 20)[-1] is None


def test_growth_that_is_given_back_is_forgotten_at_once():
    assert rates_after_a_leak(100) == [None]
