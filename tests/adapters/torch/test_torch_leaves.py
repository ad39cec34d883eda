"""Which tensors are differentiated by: weights however they are read, and no constants."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradcheck
from torch_kernels import RIGHT_AND_WRONG, at_pointer, function_of, tensor


def scaled_by_pointer(sign):
    def forward(x, gain):
        out = torch.empty_like(x)
        at_pointer(out)[:] = at_pointer(x) * at_pointer(gain)
        return out

    return function_of(forward, lambda _, dy, x, gain: (dy * gain, sign * (dy * x).sum(0)))


@RIGHT_AND_WRONG
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_weight_that_a_kernel_takes_by_its_pointer(checkpointed, is_right, verdict):
    gain, scale = nn.Parameter(tensor(5, seed=1)), scaled_by_pointer(1 if is_right else -1)

    def layer(x):
        return scale(x, gain)

    fn = (lambda x: checkpoint(layer, x, use_reentrant=True)) if checkpointed else layer
    result = gradcheck.check(fn, tensor(4, 5).requires_grad_())
    assert result.verdict == verdict
    assert [*result.right, *(f.input for f in result.findings)] == ["x", "parameter"]


def test_a_weight_that_a_kernel_reads_behind_autograd_gets_no_gradient():
    gain = nn.Parameter(tensor(5, seed=1))

    def forward(x):
        return x * torch.from_numpy(at_pointer(gain).copy())

    scale = function_of(forward, lambda _, dy, x: forward(dy))
    assert [f.cause for f in gradcheck.check(scale, tensor(4, 5)).findings] == ["missing"]


def test_a_weight_that_only_the_graph_shows():
    gain = nn.Parameter(tensor(5, seed=1))

    def as_an_extension_would(x):
        with torch._C._DisableTorchDispatch():
            return x * gain

    assert gradcheck.check(as_an_extension_would, tensor(4, 5)).right == ["x", "parameter"]


def test_a_weight_that_the_call_unfreezes():
    layer = nn.Linear(5, 2).requires_grad_(False)
    result = gradcheck.check(lambda x: layer.requires_grad_()(x), tensor(4, 5))
    assert result.right == ["x", "weight", "bias"] and not layer.weight.requires_grad


def test_arguments_that_need_no_gradient_are_constants_once_one_does():
    args = tensor(3, 4).requires_grad_(), torch.tensor([0, 1, 3]), tensor(4).abs()
    result = gradcheck.check(functional.cross_entropy, args)
    assert (result.verdict, result.right, result.skipped) == ("pass", ["input"], ["weight"])
    assert not result.zero and "skipped, as constants: weight" in str(result)
    assert gradcheck.check(functional.cross_entropy, result.args).skipped == ["weight"]
    for check in (gradcheck.check_determinism, gradcheck.check_precision):
        assert check(functional.cross_entropy, args).skipped == ["weight"]
    assert gradcheck.check(functional.cross_entropy, args, reference=functional.cross_entropy)
    assert gradcheck.check(torch.mul, (args[0], args[2]), wrt=[1]).right == ["args[1]"]


def test_an_argument_that_a_kernel_refuses_to_differentiate_by_is_a_constant():
    args = tensor(3, 4), torch.tensor([0, 1, 3]), tensor(4).abs()
    assert gradcheck.check(functional.cross_entropy, args).skipped == ["weight"]
    with pytest.raises(gradcheck.UsageError, match="'weight', by which fn cannot be diff"):
        gradcheck.check(functional.cross_entropy, args, wrt=["weight"])


def test_wrt_leaves_the_flag_of_an_input_alone():
    block, x = nn.Linear(5, 4), tensor(4, 5).requires_grad_()
    assert gradcheck.check(lambda x: checkpoint(block, x, use_reentrant=True), x, wrt=[block])
    assert x.grad is None
