"""Nothing is left changed by either pass: after a verdict, an exception or an interrupt."""

import contextlib
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import gradcheck
from torch_kernels import at_pointer, function_of, tensor

CHECKS = pytest.mark.parametrize(
    "check", [gradcheck.check, gradcheck.blame, gradcheck.check_determinism]
)


@CHECKS
@pytest.mark.parametrize("by_pointer", [False, True])
def test_what_a_backward_pass_accumulates(check, by_pointer):
    weight = nn.Parameter(tensor(5, 3, seed=1))
    weight.main_grad = torch.zeros(20)[5:].view(5, 3)

    def backward(_, dy, x, w):
        if by_pointer:
            at_pointer(w.main_grad)[:] += (x.T @ dy).numpy(force=True)
        else:
            w.main_grad.add_(x.T @ dy)
        w.was_added = True
        return dy @ w.T, x.T @ dy

    product = function_of(torch.matmul, backward)
    assert check(lambda x: product(x, weight), tensor(4, 5))
    assert not weight.main_grad.any() and not hasattr(weight, "was_added")


def test_what_a_backward_pass_writes_to_a_tensor_that_nothing_leads_to():
    hidden = types.ModuleType("torch.hidden")
    hidden.total = torch.zeros(4)

    def backward(_, dy, x):
        hidden.total.add_(dy)
        return dy

    assert gradcheck.check(function_of(torch.clone, backward), tensor(4))
    assert not hidden.total.any()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.02, "fail")])
@pytest.mark.parametrize("has_run", [False, True])
def test_an_optimizer_that_steps_in_a_hook(has_run, factor, verdict, set_to_none):
    model, x = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 2)), tensor(4, 5)
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad(set_to_none)

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    if has_run:
        model(x).sum().backward()

    def everything():
        return model.state_dict(), [each.state_dict()["state"] for each in optimizers.values()]

    before, steeper = (
        copy.deepcopy(everything()),
        function_of(torch.clone, lambda _, dy, x: factor * dy),
    )
    assert gradcheck.check(lambda x: steeper(model(x)), x).verdict == verdict
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.is_hooked, self.history = nn.Linear(5, 2), False, {"sizes": []}
        self.counts = types.SimpleNamespace(calls=0)

    def forward(self, x):
        if not self.is_hooked:
            self.linear.register_forward_hook(lambda _, __, y: 2 * y)
            self.linear.weight.register_hook(lambda gradient: None)
            self.is_hooked = True
        self.history["sizes"].append(len(x))
        self.counts.calls += 1
        return self.linear(x) * len(self.history["sizes"]) * self.counts.calls


@pytest.mark.parametrize("error", [None, NameError, KeyboardInterrupt])
def test_the_containers_hooks_and_flags_of_a_module(error):
    layer, critic, x, calls = Keeper(), nn.Linear(2, 1), tensor(4, 5), []

    def loss(x):
        critic.requires_grad_(False)
        y = critic(layer(x))
        calls.append(1)
        if error and len(calls) == 3:
            raise error
        return y

    expected = 2 * layer.linear(x)
    with pytest.raises(error) if error else contextlib.nullcontext():
        assert gradcheck.check(loss, x)
    assert layer.history == {"sizes": []} and not layer.linear.weight._backward_hooks
    assert critic.weight.requires_grad and len(calls) >= 3
    torch.testing.assert_close(layer(x), expected)


@CHECKS
def test_a_write_through_a_pointer(check):
    largest = torch.zeros(1)

    def forward(x):
        at_pointer(largest)[0] = max(at_pointer(largest)[0], abs(at_pointer(x)).max())
        return 2 * x

    assert check(function_of(forward, lambda _, dy, x: 2 * dy), tensor(6))
    assert not largest.any()


def test_statistics_that_an_op_updates_without_saying_so():
    mean, variance = torch.zeros(5), torch.ones(5)

    def fn(x):
        torch.batch_norm_update_stats(x.detach(), mean, variance, 0.1)
        return x.sin()

    assert gradcheck.check(fn, tensor(4, 5))
    assert not mean.any() and (variance == 1).all()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_argument_that_is_written_to_or_marked(needs_gradient):
    layer, x, other = nn.Linear(5, 5), tensor(6, 5)[2:], tensor(5, seed=1)
    x.requires_grad_(needs_gradient)

    def fn(x, other):
        other.requires_grad_().register_hook(lambda gradient: None)
        return x.add_(layer.bias).t_().sin() * other[:, None]

    assert gradcheck.check(fn, (x, other))
    assert torch.equal(x, tensor(6, 5)[2:]) and x.is_leaf and x.requires_grad == needs_gradient
    assert not other.requires_grad and not other._backward_hooks and other.grad is None


def test_an_argument_that_a_kernel_overwrites_through_its_pointer():
    def forward(x):
        y = 2 * x
        at_pointer(x)[:] = 0
        return y

    x = tensor(6).requires_grad_()
    gradcheck.check(function_of(forward, lambda _, dy, x: 2 * dy), x)
    assert torch.equal(x, tensor(6))


def test_a_tensor_that_is_replaced_in_a_plain_object_or_a_closure():
    average, total = types.SimpleNamespace(value=torch.ones(4), steps=0), torch.ones(4)

    def fn(x):
        nonlocal total
        total, average.value, average.steps = total + 1, 2 * average.value, average.steps + 1
        return x * total * average.value

    assert gradcheck.check(fn, tensor(4))
    assert (total == 1).all() and (average.value == 1).all() and not average.steps


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_memory_that_is_read_only_is_not_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.float32([1, np.nan, 2]))
    table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    assert gradcheck.check(lambda x, first: x * table.nan_to_num() * first, (tensor(3), table[:1]))


def test_a_tensor_in_reach_whose_gradient_has_no_memory():
    """The compiler keeps such tensors, and a compiled model can lead to them."""
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(300, requires_grad=True)
        fake.grad = gradient = torch.ones(300)
    kept = [fake]
    assert gradcheck.check(lambda x: len(kept) * x * x, torch.ones(3))
    assert fake.grad is gradient
