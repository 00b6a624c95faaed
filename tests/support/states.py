"""Small training states, and an exact comparison of nested ones."""

import math

import numpy
import torch


def trained(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.arange(12.0).view(3, 4)).exp().sum().backward()
        optimizer.step()

    for _ in range(steps):
        step()
    return model, optimizer, step


def raw(tensor):
    if not tensor.numel():
        return b""
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def assert_same(found, expected, where="state"):
    assert type(found) is type(expected), where
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        same_bits = raw(found) == raw(expected)
        assert same_bits, where
    elif isinstance(expected, numpy.ndarray):
        numpy.testing.assert_array_equal(found, expected, err_msg=where, strict=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, float) and math.isnan(expected):
        assert math.isnan(found), where
    else:
        assert found == expected, where
