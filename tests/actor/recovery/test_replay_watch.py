"""When a replayed call that does not return is given up, tick by tick."""

import itertools
from types import SimpleNamespace

import pytest

from raykeep.actor.recovery import replay_watch
from raykeep.distributed.identity import ActorIdentity
from raykeep.store.actor_records import Enrolment
from raykeep.timeouts import Timeouts


@pytest.mark.parametrize(
    ("cpu_share", "options", "seconds"),
    [
        (0.0, {}, 40),
        (0.08, {}, 40),  # it polls
        (0.5, {}, None),
        (0.0, {"size": 2}, 160),
        (0.0, {"awaited": ["another"]}, None),
        (0.5, {"call_timeout": 50}, 54),
    ],
)
def test_a_replay_is_blocked_once_it_is_still_or_past_its_limit(
    monkeypatch, cpu_share, options, seconds
):
    cpu, blocked = itertools.count(step=cpu_share / 2), []
    childless = SimpleNamespace(children=lambda recursive: [])
    monkeypatch.setattr(replay_watch, "psutil", SimpleNamespace(Process=lambda: childless))
    monkeypatch.setattr(replay_watch, "cpu_seconds", lambda _: next(cpu))
    monkeypatch.setattr(replay_watch, "warn", lambda *_: None)
    context = SimpleNamespace(
        launch=SimpleNamespace(timeouts=Timeouts()),
        identity=ActorIdentity("a", size=options.get("size", 0)),
        watchdog=SimpleNamespace(enrolment=Enrolment(call_timeout=options.get("call_timeout"))),
        outbox=SimpleNamespace(awaited=lambda: options.get("awaited", [])),
    )
    watch = replay_watch.ReplayWatch(context, blocked.append)
    with watch.over("train", 2.0):
        for _ in range(400):
            if not blocked:
                watch._poll()
    said = [str(each).partition(" s ")[0] for each in blocked]
    assert said == ([f"the replay of train has waited {seconds}"] if seconds else [])
