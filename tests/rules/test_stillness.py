"""What counts as still, and for how long that is allowed."""

import pytest

from raykeep.rules.stillness import Activity, Stillness, time_allowed


def after(readings, tick=1.0, **options):
    stillness = Stillness(**options)
    return [stillness.add(each, tick) for each in readings]


def test_progress_or_a_reason_to_wait_starts_the_count_again():
    a, b = Activity("a"), Activity("b")
    assert after([a, a, a, b, b, None, None, b, b]) == [0, 1, 2, 0, 1, 0, 0, 0, 1]


def test_time_in_which_the_job_is_suspended_does_not_count():
    assert after([Activity("a")] * 3, tick=0.0) == [0, 0, 0]


@pytest.mark.parametrize(
    ("total", "noise", "work"),
    [("cpu_seconds", 0.02, 0.05), ("wakeups", 0.4, 1), ("bytes_moved", 1000, 100_000)],
)
def test_noise_is_still_and_slow_steady_work_is_not(total, noise, work):
    def longest(rate):
        return max(after(Activity("a", **{total: rate * second}) for second in range(101)))

    assert longest(noise) == 100
    assert longest(work) < 15


def test_a_detector_may_allow_for_the_cpu_that_polling_takes():
    polling = [Activity("a", 0.08 * second) for second in range(101)]
    assert after(polling, cpu_share=0.1)[-1] == 100


def test_the_time_allowed_follows_the_usual_time_and_grows_with_each_try():
    assert [time_allowed(30, 1), time_allowed(30, 10), time_allowed(30, 1, 2)] == [30, 200, 480]
