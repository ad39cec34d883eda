"""Large frozen weights are not copied, unless something may write to them."""

import pytest
import torch

import gradcheck
from dialects import dialect
from gradcheck.adapters.torch.binding import state
from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.twin.validate import trace


@pytest.fixture
def layer(monkeypatch):
    monkeypatch.setattr(state, "_LARGEST_SAVED", 0)
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4)
    layer.weight.requires_grad_(False)
    return layer


def pointers(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def test_neither_the_state_nor_the_twin_has_a_copy_of_a_frozen_weight(layer):
    with bind(layer, torch.ones(2, 4)) as call:
        given = trace(Engine(call), seed=0).proved_twin.wide.given.values()
        assert pointers(t for t in given if t.shape == (4, 4)) == pointers([layer.weight])


def test_the_twin_shares_the_saved_copy_of_a_trained_weight(layer):
    with bind(layer, torch.ones(2, 4)) as call:
        given = trace(Engine(call), seed=0).proved_twin.wide.given.values()
        own = pointers(t for t in given if t.shape == (4,))
        assert own == pointers([call.state.saved_tensor(layer.bias)]) != pointers([layer.bias])


def by_an_op(layer, y):
    layer.weight.data[0] += 1
    return y


def through_numpy(layer, y):
    layer.weight.numpy()[0] += 1
    return y


def in_the_backward_pass(layer, y):
    y.register_hook(lambda _: by_an_op(layer, None))
    return y


@pytest.mark.parametrize("write", [by_an_op, through_numpy, in_the_backward_pass])
def test_one_that_is_written_to_is_put_back(layer, write):
    before = layer.weight.clone()
    gradcheck.check(lambda x: write(layer, layer(x)), torch.ones(2, 4))
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])
def test_one_that_is_listed_is_checked_and_put_back(layer, factor, verdict):
    before = layer.weight.clone()

    def fn(x):
        return dialect("torch").steeper(layer(x), factor)

    assert gradcheck.check(fn, torch.ones(2, 4), wrt=[layer.weight]).verdict == verdict
    assert torch.equal(layer.weight, before) and not layer.weight.requires_grad
