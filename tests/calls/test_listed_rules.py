"""What `intended` lists is still run, and whatever `blame` names can be listed."""

import pytest
import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

from dialects import NAMES, dialect
from gradcheck import blame, check
from inputs import normal

X = torch.tensor(normal(3, 8, dtype="float32"))
RULES = {
    None: lambda dy, x: dy,
    "non_finite": lambda dy, x: dy * (x - x) / (x - x),
    "error": lambda dy, x: dy * [][0],
    "shape": lambda dy, x: dy[:2],
}


class Round(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, dy):
        return dy


@pytest.mark.parametrize("d", [dialect(name) for name in NAMES], ids=NAMES)
@pytest.mark.parametrize("cause", RULES)
def test_a_listed_rule_must_give_a_usable_gradient(d, cause):
    rule = d.with_backward(d.round, lambda _, dy, x: RULES[cause](dy, x))
    result = check(lambda x: d.sin(rule(2 * x)), d.array(normal(5), "float32"), intended=[rule])
    assert [finding.cause for finding in result.findings] == ([cause] if cause else [])
    assert bool(result) == (cause is None) and len(result.culprits) == len(result.findings)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])
def test_a_surrogate_that_also_runs_under_no_grad(factor, verdict):
    def quantised(x):
        with torch.no_grad():
            scale = (x.amax() - x.amin()) / 255
            zero, target = Round.apply(x.amin() / scale), Round.apply(x)
        levels = Round.apply(dialect("torch").steeper(x, factor) / scale) - zero
        return (levels.clamp(-1, 256) + zero) * scale - target

    assert check(quantised, X, intended=[Round, "stop_gradient"]).verdict == verdict
    assert check(quantised, X, intended=[Round]).verdict == "fail"


def test_a_stop_before_a_listed_rule_is_not_excused():
    assert check(lambda x: Round.apply(x.detach()) + x, X, intended=[Round]).verdict == "fail"


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.02, "fail")])
def test_an_op_of_pytorch_goes_by_the_name_that_blame_prints(factor, verdict):
    quantise, name = FusedMovingAvgObsFakeQuantize(), "_fused_moving_avg_obs_fq_helper"
    assert name in str(blame(quantise, X))
    steeper = dialect("torch").steeper
    assert (
        check(lambda x: quantise(steeper(x, factor)).sin(), X, intended=[name]).verdict == verdict
    )


@pytest.mark.parametrize("item", ["sin_", torch.ops.aten.sin_])
def test_an_op_that_writes_in_place_can_be_listed(item):
    def fn(x):
        y = 2 * x
        y.sin_()
        return y.exp()

    assert check(fn, X, intended=[item]).intended == ["sin_"] and check(fn, X, intended=[item])


def test_a_gradient_that_is_taken_without_its_graph_is_a_stop():
    def penalty(x):
        return x * torch.autograd.grad(x.sin().sum(), x)[0]

    assert [culprit.name for culprit in blame(penalty, X).culprits] == ["grad"]
    assert check(penalty, X, intended=["grad"]) and check(penalty, X, intended=["stop_gradient"])


def test_a_value_that_leaves_behind_a_stop():
    assert "list that stop" in str(blame(lambda x: x * x.sum().item(), X))
    assert check(lambda x: x * x.detach().sum().item(), X, intended=["stop_gradient"])
