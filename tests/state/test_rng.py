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
