"""The driver's state of an older mark is read in today's shape."""

import pytest
import torch
from torch.utils.data import DataLoader

from raykeep.driver.steps import driver_state
from raykeep.driver.variables.loop_state import Epochs
from raykeep.state import fingerprint, rng
from raykeep.util import pickling


def test_what_the_first_version_lacks_is_empty():
    stored = driver_state.decode(pickling.dumps(({"kept": 1}, {"python": b""})))
    assert stored == driver_state.DriverState({"kept": 1}, {"python": b""}, {}, (), None, {})


def shuffled():
    return DataLoader(range(9), shuffle=True, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("version", [3, 5])
def test_a_shuffled_epoch_goes_on_in_its_order(version):
    first = Epochs(loader := shuffled())
    for _ in range(9):
        first.next()
    start = rng.capture(), [loader.generator.get_state()] * 2  # the loader's and its sampler's
    iterator = iter(loader)
    order = [int(each) for each in iterator]
    if version == 5:
        loader.generator.set_state(start[1][0])
        start = first._random.capture(), []
    last = fingerprint.of_value("", torch.tensor(order[3:4]))
    resumed = Epochs(shuffled())
    resumed.load_state_dict({"place": (1, 4, start, last), "loader": None})
    assert [int(resumed.next()[1]) for _ in range(5)] == order[4:]
