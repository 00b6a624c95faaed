"""What the watchdog makes of a probe that stops reporting, poll by poll."""

from types import SimpleNamespace as value

from raykeep.store.actor_records import Enrolment
from raykeep.timeouts import Timeouts
from raykeep.watchdog import hang_detector


def test_a_silent_probe_is_not_believed_and_is_warned_of_once_each_time(monkeypatch):
    report = value(node_id="n", time=0, actors={"a": value(worker_id="w")})
    actor = value(name="a", enrolment=Enrolment(), failures=value(lost=None))
    launch = value(folder=None, number=1, timeouts=Timeouts(silent=4))
    detector = hang_detector.HangDetector(launch, value(actors={"a": actor}, ranks_of=lambda _: []))
    seen = []
    monkeypatch.setattr(hang_detector, "read_reports", lambda *_: [report])
    detector._check = lambda _, samples: seen.append("fresh" if samples else "stale")
    detector._warn_of_a_silent_probe = lambda *_: seen.append("warned")
    for report.time in [1] * 6 + [2] * 6:
        detector._due = 0.0
        detector.poll()
    assert seen == ["fresh", "fresh", "fresh", "stale", "warned", "stale", "stale"] * 2
