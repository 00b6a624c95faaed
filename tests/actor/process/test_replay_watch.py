"""When a replayed call that does not return is given up, tick by tick."""

import itertools
from types import SimpleNamespace

import pytest

from raykeep.actor.process import waits
from raykeep.timeouts import Timeouts


@pytest.mark.parametrize(
    ("cpu_share", "options", "seconds"),
    [
        (0.0, {}, 40),
        (0.08, {}, 40),  # it polls
        (0.5, {}, None),
        (0.0, {"is_rank": True}, 160),
        (0.0, {"is_excused": lambda: True}, None),
        (0.5, {"call_timeout": 50}, 54),
    ],
)
def test_a_replay_is_blocked_once_it_is_still_or_past_its_limit(
    monkeypatch, cpu_share, options, seconds
):
    cpu, blocked = itertools.count(step=cpu_share / 2), []
    childless = SimpleNamespace(children=lambda recursive: [])
    monkeypatch.setattr(waits, "psutil", SimpleNamespace(Process=lambda: childless))
    monkeypatch.setattr(waits, "cpu_seconds", lambda _: next(cpu))
    monkeypatch.setattr(waits, "warn", lambda *_: None)
    options = {"call_timeout": None, "is_rank": False, "is_excused": lambda: False} | options
    launch = SimpleNamespace(timeouts=Timeouts())
    watch = waits.ReplayWatch(launch, "a", on_blocked=blocked.append, **options)
    with watch.over("train", 2.0):
        for _ in range(400):
            if not blocked:
                watch._poll()
    said = [str(each).partition(" s ")[0] for each in blocked]
    assert said == ([f"the replay of train has waited {seconds}"] if seconds else [])
