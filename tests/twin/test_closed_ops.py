"""Kernels that no recorder can open: their precision, and single wrong entries behind them."""

import numpy as np
import pytest
import torch

from costs import cost, guards, within
from gradcheck import check
from inputs import normal


def closed_tanh(inner="float32", factors=1.0):
    """Computes in the type `inner`, whatever it is given."""

    def apply(formula, *tensors):
        found = formula(*(t.detach().numpy().astype(inner) for t in tensors))
        return torch.from_numpy(found.astype(inner)).to(tensors[0].dtype)

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return apply(np.tanh, x)

        @staticmethod
        def backward(context, dy):
            return apply(lambda x, dy: factors * dy / np.cosh(x) ** 2, *context.saved_tensors, dy)

    return Tanh.apply


@pytest.mark.parametrize("reference", [None, torch.tanh], ids=["slope", "reference"])
@pytest.mark.parametrize("size", [8, 3000])
def test_float32_inside_float64_is_measured(size, reference):
    x = torch.tensor(normal(size))
    assert check(closed_tanh(), x, reference=reference)
    assert check(closed_tanh(factors=1.003), x, reference=reference).verdict == "fail"
    assert check(closed_tanh("float64", 1 + 1e-5), x, reference=reference).verdict == "fail"


def test_float16_inside_is_no_false_alarm():
    x = torch.tensor(normal(3000, dtype="float32"))
    assert check(closed_tanh("float16"), x, reference=torch.tanh)
    assert check(closed_tanh("float16", 1.1), x, reference=torch.tanh).verdict == "fail"


def test_one_dropped_entry_is_no_kink():
    x, factors = torch.tensor(normal(100_003, dtype="float32")), np.ones(100_003)
    x[-1], factors[-1] = 0.4, 0
    result = check(lambda x: closed_tanh(factors=factors)(x).square().mean(), x)
    assert result.findings[0].input_index == (100_002,)


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y.sin().sum()], ids=["all", "sum"])
@pytest.mark.parametrize("seed", range(4))
def test_the_resolution_says_which_single_entry_would_have_shown(seed, after):
    x, factors = torch.tensor(normal(5000, dtype="float32", seed=seed)), np.ones(5000)
    x[17] = 0.7
    right = check(lambda x: after(closed_tanh()(x)), x, seed=seed)
    assert right and "one wrong entry alone" in str(right)
    factors[17] += right.resolution
    assert check(lambda x: after(closed_tanh(factors=factors)(x)), x, seed=seed).verdict == "fail"
    assert "one wrong entry" not in str(check(torch.tanh, x))


@guards("probing by size")
def test_a_small_input_behind_a_closed_op_is_probed_first():
    x = torch.tensor(normal(128, dtype="float32"))
    result = check(closed_tanh(), x)
    assert result and within(cost(result), 200) and not result.exhaustive
    assert result.resolution < 1e-2 and check(closed_tanh(), x, exhaustive=True).exhaustive


@pytest.mark.parametrize("size", [1, 1e-2, 1e-4])
@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.1, "fail"), (0, "fail")])
def test_one_wrong_entry_shows_in_those_probes_however_faint(size, factor, verdict):
    x, factors, weights = torch.tensor(normal(128, dtype="float32")), np.ones(128), torch.ones(128)
    factors[5], weights[5] = factor, size
    fn = closed_tanh(factors=factors)
    assert check(lambda x: fn(x) * weights, x).verdict == verdict


@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.1, "fail")])
def test_a_rule_that_looks_for_the_result_of_a_closed_op_among_its_inputs(factor, verdict):
    class Largest(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            y = torch.from_numpy(x.detach().numpy().max(1, keepdims=True))
            context.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(context, dy):
            x, y = context.saved_tensors
            return factor * dy * (x == y)

    x = torch.tensor(normal(300, 2, dtype="float32") + np.float32([5, -5]))
    assert check(lambda x: Largest.apply(x / 3), x).verdict == verdict
