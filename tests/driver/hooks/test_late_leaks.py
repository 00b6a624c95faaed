"""Leaks that begin late, as the driver and as guard see them, mostly on generated curves."""

import math
import random
import re

import pytest

from raykeep.rules.creep import HISTORY, LEAST_STEPS, MIB, Action, action_for, growth_of
from raykeep.supervisor.memory_curves import MemoryCurve
from tests.support.runs import BARE_RAY, run_python, status

LIMIT = 64_000 * MIB
SEEDS = range(8)


def calm(seed):
    """MiB by step: a warm-up, a drift, noise, and on some seeds a save's buffers or a late free."""
    dice = random.Random(seed)
    warm_up, pace = dice.uniform(0, 4000), dice.uniform(1, 8)
    drift, noise = dice.choice([0, 0.012, 0.2]), dice.choice([0, 1, 10, 40])
    spike, period, freed = dice.choice([0, 0, 900]), dice.randint(40, 90), dice.choice([0, 1500])

    def mib_at(step):
        level = 1000 + warm_up * (1 - math.exp(-step / pace)) + drift * step
        level += spike * (step % period == period - 1) + freed * (step < 10)
        return level + random.Random(f"{seed} {step}").uniform(0, noise)

    return mib_at


def sawtooth(seed):
    dice, base = random.Random(seed), calm(seed)
    rate, period = dice.uniform(5, 60), dice.randint(4, 120)
    return lambda step: base(step) + rate * (step % period)


def leaking(base, onset, rate=30):
    return lambda step: base(step) + rate * max(step - onset, 0)


def judged(mib_at, first, last):
    """Yields each step that shows growth, with that and what the driver does about it."""
    series = [int(mib_at(step) * MIB) for step in range(last)]
    for step in range(first, last):
        if growth := growth_of(series[: step + 1][-HISTORY:]):
            yield step, growth, action_for(growth, LIMIT - series[step], growth.rate, 100_000)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("onset", [100, 600, 2000])
def test_a_leak_that_begins_late_is_warned_of_within_20_steps_at_its_rate(seed, onset):
    found = list(judged(leaking(calm(seed), onset), onset, onset + 100))
    step, growth, _ = next(each for each in found if each[2] is Action.WARN)
    assert step <= onset + 20
    assert step - growth.steps == pytest.approx(onset, abs=4)
    later = [growth.rate / MIB for at, growth, _ in found if at >= step]  # as the panel has them
    assert later == pytest.approx([30] * len(later), rel=0.2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shape", [calm, sawtooth])
def test_warm_ups_noise_and_sawteeth_raise_no_alarm(shape, seed):
    found = list(judged(shape(seed), 1, 700))
    assert [step for step, _, action in found if action is not Action.WATCH] == []
    # Nor does the panel forecast much from them, once the first tooth is over.
    assert [
        g for step, g, _ in found if step > 130 and g.steps >= LEAST_STEPS and g.rate > MIB
    ] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_late_warm_up_or_jump_raises_no_alarm(seed):
    base, size, pace = calm(seed), 300 * (seed + 1), 0.01 + seed

    def mib_at(step):
        return base(step) + size * (1 - math.exp(-max(step - 300, 0) / pace))

    assert [
        step for step, _, action in judged(mib_at, 300, 420) if action is not Action.WATCH
    ] == []


def guards_warnings(mib_at, seconds_a_step, steps, limit=LIMIT):
    curve = MemoryCurve()
    for second in range(steps * seconds_a_step):
        size = int(mib_at(step := second // seconds_a_step) * MIB)
        curve.add(second, size, size)
        if text := curve.warning(limit - size):
            yield step, text


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("seconds_a_step", [1, 3])
def test_guard_warns_of_a_late_leak_once_at_its_rate(seed, seconds_a_step):
    mib_at = leaking(calm(seed), 600)
    limit = int(mib_at(900) * MIB)  # and it goes on past that
    [(step, text)] = guards_warnings(mib_at, seconds_a_step, 1000, limit)
    size, unit = re.match(r"has grown ([\d.]+) ([MG])iB a minute", text).groups()
    assert 600 < step <= 620
    assert float(size) * {"M": 1, "G": 1024}[unit] == pytest.approx(1800 / seconds_a_step, rel=0.2)


@pytest.mark.parametrize("seed", SEEDS)
def test_guard_raises_no_alarm_on_a_warm_up_or_short_teeth(seed):
    base = calm(seed)
    assert (
        list(guards_warnings(lambda step: base(step) + 30 * (step % (5 + 2 * seed)), 1, 400)) == []
    )


def test_guard_takes_slow_imports_for_no_leak():
    assert list(guards_warnings(lambda second: 12 * min(second, 70), 1, 200, 8000 * MIB)) == []


LATE = """
import sys, ray, raykeep

class Leaky(raykeep.KeptActor):
    transient = ("leaked",)

    def work(self, mib):
        self.leaked = [*getattr(self, "leaked", ()), b"x" * (mib << 20)]

with raykeep.start(sys.argv[1]) as run:
    actor = Leaky.options(name="leaky").remote()
    for step in run.steps(1_000_000, progress=False):
        if step == 630:
            break
        ray.get(actor.work.remote(30 * (step >= 600)))
"""


@pytest.mark.clusters
def test_a_real_actor_that_leaks_after_600_quiet_steps_is_warned_of_once(tmp_path, run_dir):
    run_python(tmp_path, "-c", LATE, run_dir, env=BARE_RAY)
    [warning] = status(run_dir)["warnings"]
    rate, since = re.match(
        r"leaky has grown (\S+) MiB a step since step (\d+)", warning["text"]
    ).groups()
    assert 600 < warning["step"] <= 620
    assert (float(rate), int(since)) == (pytest.approx(30, rel=0.2), pytest.approx(600, abs=4))
