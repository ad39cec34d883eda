"""TorchScript, higher-order operators, earlier graphs, and tensors that cannot be handled."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import gradcheck
from commands import python
from torch_kernels import NEEDS_TORCHSCRIPT, function_of, tensor

pytestmark = pytest.mark.filterwarnings("ignore")
steeper = function_of(torch.clone, lambda _, dy, x: 1.02 * dy, "Steeper")


@NEEDS_TORCHSCRIPT
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(how):
    model = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Tanh())
    x = tensor(4, 5)
    model = torch.jit.script(model) if how == "script" else torch.jit.trace(model, x)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    result = gradcheck.check(model, x).raise_for_verdict()
    assert {"0.weight", "1.weight"} <= set(result.right)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    culprits = gradcheck.blame(lambda x: steeper(model(x)), x).culprits
    assert [culprit.name for culprit in culprits] == ["Steeper"]


def branches(layer, x):
    return torch.cond(x.sum() > 100, lambda x: x.cos(), lambda x: layer(x).sin(), (x,))


def loop(layer, x):
    start = torch.tensor(0), x
    return torch.while_loop(lambda k, _: k < 3, lambda k, h: (k + 1, layer(h).tanh()), start)[1]


@pytest.mark.parametrize("time_limit", [None, 600])
@pytest.mark.parametrize("fn", [branches, pytest.param(loop, marks=pytest.mark.long)])
def test_a_higher_order_operator(fn, time_limit):
    layer, x = nn.Linear(5, 5), tensor(2, 5).requires_grad_()
    result = gradcheck.check(fn, (layer, x), time_limit=time_limit)
    assert result.right == ["x", "weight", "bias"] and result.rounding is not None
    wrong = gradcheck.blame(lambda x: fn(layer, steeper(x)), x, time_limit=time_limit)
    assert [culprit.name for culprit in wrong.culprits] == ["Steeper"]


def test_a_function_whose_first_run_imports_the_compiler(tmp_path, with_extras):
    source = (
        "import gradcheck, torch; "
        "branches = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)); "
        "print(gradcheck.check(branches, torch.ones(3), time_limit=600).right)"
    )
    ran = python("-c", source, cwd=tmp_path)
    assert ran.stdout.strip() == "['x']", ran.stderr


@pytest.mark.long
def test_an_operator_with_no_backward_pass_on_this_device_gets_no_internal_error():
    with pytest.raises(gradcheck.UsageError, match="nothing to differentiate"):
        gradcheck.check(lambda q: flex_attention(q, q, q), tensor(1, 1, 4, 16))


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "captured"])
def test_an_earlier_activation_beside_a_reentrant_checkpoint(inside):
    encoder, block, x = nn.Linear(5, 5), nn.Linear(5, 3), tensor(4, 5)
    memory = encoder(x).tanh()

    def decode(x):
        if inside:
            return checkpoint(lambda h: block(h * memory), x, use_reentrant=True)
        return checkpoint(block, x * memory, use_reentrant=True)

    x.requires_grad_()
    assert len(gradcheck.check(decode, x).raise_for_verdict().right) == 3
    assert gradcheck.check(lambda x: decode(steeper(x)), x).verdict == "fail"
    assert encoder.weight.grad is None
    memory.sum().backward()
    assert encoder.weight.grad.any()


def test_the_history_of_an_earlier_activation_is_no_part_of_the_call():
    layer = nn.Linear(5, 5)
    hidden = layer(tensor(4, 5, seed=1))
    assert gradcheck.check(lambda x: layer(x * hidden), tensor(4, 5))


def test_an_earlier_activation_that_retains_its_gradient():
    hidden = nn.Linear(5, 5)(tensor(4, 5, seed=1))
    hidden.retain_grad()
    assert gradcheck.check(lambda x: (x * hidden).sin(), tensor(4, 5))


def jagged():
    return torch.nested.nested_tensor([tensor(2, 3), tensor(4, 3)], layout=torch.jagged)


@pytest.mark.parametrize(
    "make, words",
    [
        (jagged, "a nested tensor with the layout torch.jagged"),
        (lambda: torch.nested.nested_tensor([tensor(2), tensor(3)]), "a nested tensor"),
        (lambda: torch.masked.masked_tensor(tensor(2), torch.tensor([True, False])), "Masked"),
        (lambda: torch.ones(2, device="meta"), "the meta device"),
        (lambda: tensor(2, 2).to_mkldnn(), "MKL-DNN"),
    ],
)
def test_a_tensor_that_cannot_be_handled_is_refused_by_its_kind(make, words):
    odd = make()
    with pytest.raises(gradcheck.UsageError, match=f"'x' is .*{words}"):
        gradcheck.check(lambda x: x, odd)
    with pytest.raises(gradcheck.UsageError, match=f"'output' is .*{words}"):
        gradcheck.check(lambda x: odd, tensor(2))
    result = gradcheck.check(lambda x, odd: x.sin(), (tensor(2).requires_grad_(), odd))
    assert result and result.skipped == ["odd"]


def test_a_weight_that_cannot_be_handled_is_not_left_out_in_silence():
    weight = nn.Parameter(torch.eye(3).to_sparse())
    with pytest.raises(gradcheck.UsageError, match="a sparse parameter"):
        gradcheck.check(lambda x: torch.sparse.mm(weight, x), tensor(3, 2))
    assert gradcheck.check(lambda x: torch.sparse.mm(weight, x), tensor(3, 2), wrt=[0])
    assert weight.grad is None


def test_an_error_that_only_listening_brings_about_is_a_usage_error():
    def touchy(x):
        assert not torch._C._len_torch_dispatch_stack(), "something listens"
        return x.sin()

    with pytest.raises(gradcheck.UsageError, match="fn runs, but not while"):
        gradcheck.check(touchy, tensor(2))
    with pytest.raises(ZeroDivisionError):
        gradcheck.check(lambda x: x * (1 / 0), tensor(2))


def test_a_kernel_that_takes_its_weights_to_be_contiguous():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Linear(40, 30)), tensor(2, 40)
    assert len(gradcheck.check(layer, x).raise_for_verdict().right) == 4
    layer.parametrizations.weight.original0.register_hook(lambda gradient: 1.02 * gradient)
    (finding,) = gradcheck.check(layer, x).findings
    assert finding.input.endswith("original0")
