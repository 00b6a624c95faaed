"""FSDP1's state loads at another number of ranks, or is refused by name."""

import re
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

from tests.support.resizing import Trainer, launches
from tests.support.states import assert_same

pytestmark = pytest.mark.long


class SavingItself(Trainer):
    def state_dict(self):
        parts = "model", "optimizer", "schedule"
        return {name: getattr(self, name).state_dict() for name in parts}, self.batches

    def load_state_dict(self, state):
        parts, self.batches = state
        for name, each in parts.items():
            getattr(self, name).load_state_dict(each)


ORIGINAL = {"use_orig_params": True}
OPTIONS = {
    "plain": {},
    "frozen layers": {"frozen": ("block",)},
    "mixed": {"mixed_precision": MixedPrecision(torch.float32, torch.float64, torch.float32)},
    "zero2": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    "unsharded": {"sharding_strategy": ShardingStrategy.NO_SHARD},
    "hybrid": {"shard_size": 2},
    "larger than the budget": {"width": 40_001},
}
WAYS = {name: partial(Trainer, **each) for name, each in OPTIONS.items()}
WAYS |= {f"{name}, original": partial(each, **ORIGINAL) for name, each in WAYS.items()}
WAYS["frozen within a row"] = partial(Trainer, frozen=("block.0", "head.bias"), **ORIGINAL)
WAYS["state from the start"] = partial(Trainer, optimizer="Adagrad")
WAYS["two scalars"] = partial(Trainer, optimizer="NAdam", **ORIGINAL)
SIZES = [2, 1, 2, 3, 4, 2]


@pytest.fixture(scope="module")
def resized(tmp_path_factory):
    return launches(tmp_path_factory.mktemp("resized"), SIZES, WAYS)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return launches(tmp_path_factory.mktemp("calm"), [2], WAYS, batches=3 * len(SIZES))[0]


@pytest.mark.parametrize("way", WAYS)
def test_each_launch_loads_the_whole_state_that_was_saved(resized, way):
    for before, after in pairwise(resized):
        assert before[way][1]["moments"]
        assert_same(after[way][0], before[way][1])


@pytest.mark.parametrize("way", WAYS)
def test_training_goes_on_as_at_one_size(resized, undisturbed, way):
    """Every other launch ends with gradients that the next one steps on."""
    found, wanted = resized[-1][way][1], undisturbed[way][1]
    assert found["schedule"] == wanted["schedule"]
    for part in ("weights", "moments"):
        torch.testing.assert_close(found[part], wanted[part], rtol=1e-5, atol=1e-7)


def test_an_actor_with_its_own_state_dict_loads_too(tmp_path):
    before, after = launches(tmp_path, [2, 3], {"own": SavingItself})
    assert_same(after["own"][0], before["own"][1])


def resharding(launch):
    return Trainer(launch, **OPTIONS["unsharded" if launch else "plain"])


def test_other_shards_at_the_same_size_are_refused(tmp_path):
    refusal = launches(tmp_path, [2, 2], {"other": resharding})[1]["other"]
    assert re.search(r"FSDP1 now shards model\..* in another way", refusal)


class Odd(Trainer):
    def whole(self):
        return None


class Averaging(Odd):
    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        self.average = [each.detach().clone() for each in self.model.parameters()]


class AveragingLater(Odd):
    def train(self):
        super().train()
        self.average = [each.detach().clone() for each in self.model.parameters()]


class Viewing(Odd):
    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        self.corner = next(self.model.parameters()).detach()[:2]


class Accumulating(Odd):
    def train(self):
        with self.model.no_sync():
            self.backward(dist.get_rank())


class OwnShards(Odd):
    def trained(self):
        return [each for each in self.model.parameters() if each.numel()]


class OwnGroups(Odd):
    def train(self):
        del self.optimizer.param_groups[0]["params"][: dist.get_rank()]


class Rewrapping(Odd):
    def wrapped(self, net, options):
        alone = {"auto_wrap_policy": None} if dist.get_world_size() == 1 else {}
        return super().wrapped(net, options | alone)


class Measuring(Odd):
    """Its optimizer has further state, as Adafactor and the 8-bit ones do."""

    def __init__(self, seed, measure):
        super().__init__(seed)
        self.measure = measure

    def train(self):
        super().train()
        for each, state in self.optimizer.state.items():
            state["size"] = self.measure(each.detach())


def first_two(tensor):
    return tensor.repeat(2)[:2].clone()


UNSHARDED = OPTIONS["unsharded"]
REFUSED = {
    "an average": (Averaging, r"average\.0 has the shape of a rank's shard of model\."),
    "an average of weights": (partial(Averaging, **ORIGINAL), r"average\.\d has the shape"),
    "a later average": (AveragingLater, "a tensor that a call has made has the shape"),
    "a view": (Viewing, r"holds a view of model\."),
    "no_sync": (Accumulating, r"holds back gradients of model\..*Resume at 2"),
    "no_sync, original": (partial(Accumulating, **ORIGINAL), "holds back gradients"),
    "no_sync, unsharded": (partial(Accumulating, **UNSHARDED), "holds back gradients"),
    "own shards": (partial(OwnShards, **ORIGINAL), "is now another weight"),
    "own groups": (OwnGroups, "the ranks' optimizers differ"),
    "other wrapping": (Rewrapping, r"model\..* FSDP1 wraps it in another way"),
    "a norm": (partial(Measuring, measure=torch.norm), "the size that optimizer has .* differs"),
    "blocks": (partial(Measuring, measure=first_two), "the size that optimizer has .* is not"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    ways = {name: build for name, (build, _) in REFUSED.items()}
    return launches(tmp_path_factory.mktemp("refused"), [2, 1], ways)[1]


@pytest.mark.parametrize("way", REFUSED)
def test_what_cannot_be_cut_anew_is_refused_by_name(refusals, way):
    assert re.search(REFUSED[way][1], str(refusals[way])), refusals[way]
