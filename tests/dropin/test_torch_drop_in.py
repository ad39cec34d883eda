"""The stand-ins for `torch.autograd.gradcheck` and `gradgradcheck`, beside their namesakes."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.autograd.gradcheck import GradcheckError

from gradcheck import GradientError, InconclusiveError
from gradcheck.dropin.torch import gradcheck, gradgradcheck
from kernel_faults import product
from torch_kernels import function_of, tensor

pytestmark = pytest.mark.filterwarnings("ignore")


def leaf(*shape, dtype="float64", seed=0):
    return tensor(*shape, dtype=dtype, seed=seed).requires_grad_()


def sine(backward):
    return function_of(torch.sin, lambda _, dy, x: backward(dy, x))


@pytest.mark.parametrize("ours", [gradcheck, gradgradcheck])
def test_the_parameters_are_those_of_the_namesake(ours):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(ours) == parameters(getattr(torch.autograd, ours.__name__))


def test_what_the_namesake_fails_for_its_step_size_passes():
    x = (1e3 + tensor(3, 4)).requires_grad_()
    assert not torch.autograd.gradcheck(torch.log, x, raise_exception=False)
    assert gradcheck(torch.log, (x,), eps=1e-6, atol=1e-5, fast_mode=True) is True
    assert gradgradcheck(torch.log, [x]) is True
    assert gradcheck(torch.sin, leaf(5, dtype="bfloat16"))
    assert gradcheck(lambda x: x.masked_fill(x < 0, -torch.inf), leaf(6))


def test_a_fault_too_faint_for_the_namesake_raises_its_exception():
    faint = sine(lambda dy, x: 1.0005 * dy * x.cos())
    assert torch.autograd.gradcheck(faint, leaf(4))
    assert gradcheck(faint, leaf(4), raise_exception=False) is False
    with pytest.raises(GradcheckError, match="1.0005") as raised:
        gradcheck(faint, leaf(4))
    assert isinstance(raised.value, GradientError) and raised.value.result.name == "Rule"
    assert gradcheck(faint, leaf(4), rtol=1e-3)


def test_no_verdict_is_no_pass():
    with pytest.raises(GradcheckError) as raised:
        gradcheck(torch.log, torch.tensor([-1.0, 2.0], requires_grad=True))
    assert isinstance(raised.value, InconclusiveError | GradientError)


class Tangents(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy, None

    @staticmethod
    def jvp(ctx, dx, _):
        return ctx.factor * dx if ctx.factor else torch.tensor(2 * dx.numpy())


class NoneIsNotZero(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return torch.ones(3).double() if dy is None else 2 * dy


def one_entry_off(x):
    """Behind NumPy, and among so many entries that a probe would not see it."""
    factors = torch.ones(600).double().index_fill(0, torch.tensor(77), 1.002)
    forward = lambda x: torch.from_numpy(2 * x.detach().numpy())  # noqa: E731
    return function_of(forward, lambda _, dy, x: 2 * dy * factors)(x)


def sparse():
    return torch.tensor([[0.0, 2], [3, 0]]).double().to_sparse().requires_grad_()


PAIR = leaf(3, 4), leaf(4, seed=1)
CAUGHT = {
    "unused output": (product("unused_output"), PAIR, {}),
    "second backward": (product("second_backward"), PAIR, {}),
    "undefined gradient": (NoneIsNotZero.apply, leaf(3), {}),
    "zeros upstream": (sine(lambda dy, x: dy * x.cos() * (1 + (dy == 0).any())), leaf(3), {}),
    "not reentrant": (
        sine(lambda dy, x: dy * x.cos() * (1 + 1e-12 * torch.rand(3).double())),
        leaf(3),
        {},
    ),
    "batched": (
        sine(lambda dy, x: torch.tensor(dy.numpy()) * x.cos()),
        leaf(3),
        {"check_batched_grad": True},
    ),
    "forward": (Tangents.apply, (leaf(3), 2.1), {"check_forward_ad": True}),
    "no output needs a gradient": (lambda x: x.detach().sin(), leaf(3), {}),
    "one entry": (one_entry_off, leaf(600), {}),
    "conjugate": (
        sine(lambda dy, x: dy * x.cos()),
        (leaf(2) * (1 + 2j)).detach().requires_grad_(),
        {},
    ),
    "unspecified entries": (lambda x: x.to_dense(masked_grad=True), sparse(), {}),
}


@pytest.mark.parametrize("name", CAUGHT)
def test_it_catches_what_the_namesake_catches(name):
    func, inputs, options = CAUGHT[name]
    assert not torch.autograd.gradcheck(func, inputs, raise_exception=False, **options)
    with pytest.raises(GradcheckError) as raised:
        gradcheck(func, inputs, **options)
    assert raised.value.result.verdict == "fail"


LAYER = nn.Linear(4, 2).double()
SHARED = leaf(3)
PASSED = {
    "undefined gradient": (NoneIsNotZero.apply, leaf(3), {"check_undefined_grad": False}),
    "not reentrant": (CAUGHT["not reentrant"][0], leaf(3), {"nondet_tol": 1e-9}),
    "forward alone": (
        Tangents.apply,
        (leaf(3), 2.0),
        {"check_forward_ad": True, "check_backward_ad": False, "check_batched_forward_grad": True},
    ),
    "an output with no gradient": (lambda x: (x.sin(), x.detach().cos(), x.argmax()), leaf(3), {}),
    "an input with no gradient": (lambda x, y: x * y.detach(), (leaf(3), tensor(3).double()), {}),
    "a captured weight": (lambda x: x * LAYER.weight[0] * LAYER.bias.detach()[0], leaf(4), {}),
    "parameters": (lambda x, *_: LAYER(x), (leaf(3, 4), *LAYER.parameters()), {}),
    "a captured input": (lambda _: SHARED.sin(), SHARED, {}),
    "one tensor twice": (torch.mul, (SHARED, SHARED), {"check_batched_grad": True}),
    "no leaf": (torch.sin, 2 * leaf(3), {"check_grad_dtypes": True}),
    "integers alone": (torch.argmax, leaf(3), {}),
    "empty": (torch.sin, torch.ones(0, 2).double().requires_grad_(), {}),
    "masked": (CAUGHT["unspecified entries"][0], sparse(), {"masked": True}),
    "sparse": (lambda x: x.to_dense(masked_grad=False).sin(), sparse(), {}),
    "compressed": (
        lambda x: x.to_dense(masked_grad=False).sin(),
        sparse().detach().to_sparse_csr().requires_grad_(),
        {},
    ),
}


@pytest.mark.parametrize("name", PASSED)
def test_it_judges_only_what_the_namesake_judges(name):
    func, inputs, options = PASSED[name]
    assert torch.autograd.gradcheck(func, inputs, **options)
    assert gradcheck(func, inputs, **options) is True


@pytest.mark.parametrize(
    "func, inputs, options, kind",
    [
        (torch.sin, tensor(3), {}, ValueError),
        (torch.sin, leaf(3), {"check_backward_ad": False}, AssertionError),
        (product(), PAIR, {"check_forward_ad": True}, NotImplementedError),
        (torch.Tensor.to_sparse, leaf(3), {}, ValueError),
        (torch.sin, leaf(3), {"check_sparse_nnz": True}, TypeError),
    ],
)
def test_the_exceptions_are_those_of_the_namesake(func, inputs, options, kind):
    for checker in (torch.autograd.gradcheck, gradcheck):
        with pytest.raises(kind):
            checker(func, inputs, raise_exception=False, **options)


@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
def test_nothing_is_left_changed(checker):
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), leaf(6, 3, dtype="float32")
    stream, before = torch.get_rng_state(), x.detach().clone()
    assert checker(model, x)
    assert not model[0].running_mean.any() and model[0].weight.grad is None
    assert torch.equal(x, before) and x.grad is None and torch.equal(stream, torch.get_rng_state())


@pytest.mark.parametrize(
    "backward, is_right",
    [
        (lambda dy, x: dy * x.cos(), True),
        (lambda dy, x: 3 * dy * x.cos(), True),  # wrong at first order alone
        (lambda dy, x: dy * x.cos().detach(), False),
        (lambda dy, x: (dy * x.cos()).detach(), False),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"gen_non_contig_grad_outputs": True}, {"grad_outputs": tensor(4).double()}],
    ids=["drawn", "with gaps", "given"],
)
def test_second_derivatives(backward, is_right, options):
    for checker in (torch.autograd.gradgradcheck, gradgradcheck):
        assert checker(sine(backward), leaf(4), raise_exception=False, **options) == is_right


def test_forward_over_reverse_and_a_rule_that_is_once_differentiable():
    assert gradgradcheck(torch.atan2, (leaf(3), leaf(3, seed=1)), check_fwd_over_rev=True)
    once = function_of(torch.sin, once_differentiable(lambda _, dy, x: dy * x.cos()))
    with pytest.raises(RuntimeError):
        gradgradcheck(once, leaf(3))
