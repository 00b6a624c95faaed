"""What counts as work."""

from raykeep.probe.activity import Work


def idle_after(ticks, **more):
    """Take the CPU seconds and the bytes of each tick."""
    work, cpu, moved = Work(60), 0.0, 0
    for seconds, size in ticks:
        cpu, moved = cpu + seconds, moved + size
        work.add({1: (cpu, moved)}, 1.0, **more)
    return work.idle.seconds


def test_a_garbage_collection_is_no_work():
    assert idle_after([*[(0.01, 0)] * 50, (1, 0), (1, 0), *[(0.01, 0)] * 9]) == 60


def test_a_share_of_a_core_or_a_slow_write_is_work():
    assert idle_after([(0.2, 0)] * 60) == 0
    assert idle_after([*[(0, 0)] * 4, (0, 10_000)] * 12) == 0


def test_a_dear_poll_every_other_second_is_no_work():
    assert idle_after([(0.01, 0), *[(0.01, 0), (0.3, 0)] * 30]) == 60


def test_the_records_of_polls_are_no_work():
    assert idle_after([(0.02, 20_000)] * 61, calls=10) == 60
