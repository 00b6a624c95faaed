import gc
import time
import weakref

import pytest

from raykeep.util.retries import retried

PAUSES = 1, 4, 9


def is_os_error(error):
    return isinstance(error, OSError)


@pytest.fixture
def slept(monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    return pauses


def raising(*errors):
    left = list(errors)

    def function(value):
        if left:
            raise left.pop(0)
        return value

    return function


@pytest.mark.parametrize("failures", range(4))
def test_it_pauses_after_each_failure_until_one_try_succeeds(slept, failures):
    errors, told = [OSError(n) for n in range(failures)], []
    assert retried(raising(*errors), PAUSES, is_os_error, told.append)(value=7) == 7
    assert (slept, told) == ([*PAUSES[:failures]], errors[:1])


def test_the_last_error_is_raised_with_no_pause_after_it(slept):
    with pytest.raises(OSError, match=r"^3$"):
        retried(raising(*map(OSError, range(9))), PAUSES, is_os_error)(7)
    assert slept == [*PAUSES]


@pytest.mark.parametrize("failures", range(3))
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_another_error_is_raised_at_once(slept, failures, kind):
    with pytest.raises(kind):
        retried(raising(*map(OSError, range(failures)), kind), PAUSES, is_os_error)(7)
    assert slept == [*PAUSES[:failures]]


def test_an_error_that_is_not_retried_keeps_nothing_of_its_callers_alive():
    def caller():
        held = {1}
        try:
            retried(raising(KeyError), PAUSES, is_os_error)(held)
        except KeyError:
            return weakref.ref(held)

    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
