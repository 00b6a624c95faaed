import collections
import math

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raykeep import checkpoint
from raykeep.checkpoint.boxes import Box, boxes
from raykeep.checkpoint.dtypes import DTYPES
from tests.support.states import assert_same, trained

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def noise(dtype, shape):
    top = 2 if dtype == torch.bool else 256
    raw = torch.randint(top, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
    return raw.view(dtype).reshape(shape) if raw.numel() else torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name)])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_exactly(name, tmp_path):
    dtype = getattr(torch, name)
    shapes = [(), (0,), (3, 0, 2), (7,), (5, 4)]
    state = {str(shape): noise(dtype, shape) for shape in shapes} | {"odd": noise(torch.int8, (3,))}
    checkpoint.save(state, tmp_path / "c")
    assert_same(checkpoint.load({}, tmp_path / "c"), state)


def test_shards_are_safetensors_files(tmp_path):
    state = {
        "a": torch.randn(300, 1000),
        "b": torch.arange(3, dtype=torch.int8),
        "c": torch.ones(()),
    }
    checkpoint.save({"model": state}, tmp_path / "c", budget="1MiB")
    (shard,) = (tmp_path / "c").glob("*.safetensors")
    found = safetensors.torch.load_file(shard)
    assert_same({key: found[f"model.{key}"] for key in state}, state)


def test_tensors_larger_than_the_budget_go_in_pieces_whatever_their_strides(tmp_path):
    big = torch.randn(11, 301, 401)
    state = {"plain": big, "turned": big.permute(2, 0, 1), "sparse": big[:, ::3, 5:]}
    checkpoint.save(state, tmp_path / "c", budget="1MiB")
    target = {
        "plain": torch.zeros(401, 301, 11).permute(2, 1, 0),
        "turned": torch.zeros(401, 11, 301),
        "sparse": torch.zeros(11, 101, 396, dtype=torch.float64),
    }
    before = {key: tensor.data_ptr() for key, tensor in target.items()}
    checkpoint.load(target, tmp_path / "c", budget="1MiB")
    assert_same(target, state | {"sparse": state["sparse"].double()})
    assert {key: tensor.data_ptr() for key, tensor in target.items()} == before


def test_a_model_and_a_new_optimizer_go_on_as_the_saved_ones_do(tmp_path):
    model, optimizer, step = trained(seed=0, steps=2)
    checkpoint.save({"model": model, "optimizer": optimizer, "step": 2}, tmp_path / "c")
    model2, optimizer2, step2 = trained(seed=1, steps=0)
    state = checkpoint.load({"model": model2, "optimizer": optimizer2, "step": 0}, tmp_path / "c")
    step(), step2()
    assert state["step"] == 2
    assert_same(model2.state_dict(), model.state_dict())


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    weight = torch.randn(1000, 100)
    checkpoint.save({"embed": weight, "head": weight.detach()}, tmp_path / "c")
    (shard,) = (tmp_path / "c").glob("*.safetensors")
    assert shard.stat().st_size < 1.1 * weight.nbytes
    state = checkpoint.load({}, tmp_path / "c")
    assert state["embed"] is state["head"]
    assert torch.equal(state["head"], weight)


def test_views_of_one_storage_share_it_again(tmp_path):
    flat = torch.arange(40.0)
    state = {"a": flat[8:20].view(3, 4).T, "b": flat[10:], "bits": flat[9:12].view(torch.int16)}
    state["wide"] = flat[12:14].expand(3, 2)
    checkpoint.save(state, tmp_path / "c")
    loaded = checkpoint.load({}, tmp_path / "c")
    for each in (state, loaded):
        each["b"] += 1
    assert_same(loaded, state)


def test_only_the_top_level_keys_asked_for_are_loaded(tmp_path):
    checkpoint.save({"model": {"a": torch.ones(2), "b": 1}, "rest": torch.ones(9)}, tmp_path / "c")
    state = checkpoint.load({"model": {"a": torch.zeros(2)}}, tmp_path / "c")
    assert_same(state, {"model": {"a": torch.ones(2), "b": 1}})


def test_other_objects_and_awkward_keys_come_back(tmp_path):
    state = {
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1), 1: torch.ones(2), "1": torch.ones(3), (1, "x"): None},
        "__metadata__": torch.ones(4),
        "array": numpy.arange(6.0).reshape(2, 3).T,
        "others": [{1, 2}, b"\0", torch.Size([2]), torch.bfloat16, numpy.float32(2)],
        "ordered": collections.OrderedDict(z=1, a=2),
    }
    checkpoint.save(state, tmp_path / "c")
    assert_same(checkpoint.load({}, tmp_path / "c"), state)


shapes = st.lists(st.integers(0, 5), max_size=3).map(tuple)
tensors = st.builds(noise, st.sampled_from([torch.bool, torch.bfloat16, torch.int64]), shapes)
nests = st.recursive(
    tensors | st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text(max_size=2) | st.integers(-2, 2), inner, max_size=4)
    ),
)


@seeded
@given(nests)
def test_any_nest_comes_back_both_anew_and_in_place(tmp_path_factory, nest):
    path = tmp_path_factory.mktemp("nest")
    checkpoint.save({"nest": nest}, path)
    loaded = checkpoint.load({}, path)
    assert_same(loaded, {"nest": nest})
    assert_same(checkpoint.load(loaded, path), {"nest": nest})


@seeded
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_boxes_cover_a_run_of_elements_in_order(shape, data):
    array = torch.arange(math.prod(shape)).view(shape)
    start = data.draw(st.integers(0, array.numel() - 1))
    stop = data.draw(st.integers(start + 1, array.numel()))
    parts = [array[box.index_within([0] * len(shape))] for box in boxes(shape, start, stop)]
    assert torch.cat([part.flatten() for part in parts]).tolist() == list(range(start, stop))
    assert Box((0,) * len(shape), tuple(shape)).run_within(shape) == (0, array.numel())
