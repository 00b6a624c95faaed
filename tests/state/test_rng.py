import pickle
import random

import numpy

from raykeep.state import rng


def test_what_is_captured_is_always_numpys_own_state():
    choose, draws = random.Random(0), [numpy.random.normal, numpy.random.random, int]
    numpy.random.seed(0)
    for _ in range(2000):
        choose.choice(draws)()
        captured = pickle.loads(rng.capture()["numpy"])
        numpy.testing.assert_equal(captured, numpy.random.get_state(legacy=False))


def test_what_is_captured_is_always_pythons_own_state():
    choose, saved = random.Random(0), random.getstate()
    draws = [lambda: random.gauss(0, 1), random.random, int, lambda: random.setstate(saved)]
    for _ in range(2000):
        choose.choice(draws)()
        assert rng.capture()["python"] == random.getstate()
