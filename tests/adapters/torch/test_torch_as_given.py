"""The call that is judged is the user's own: their flags, tensors, hooks and compiler."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcheck
from torch_kernels import RIGHT_AND_WRONG, function_of, tensor


def product_that_asks_about(position, otherwise):
    def backward(context, dy, x, w):
        return (dy @ w.T, x.T @ dy) if context.needs_input_grad[position] else otherwise()

    return function_of(torch.matmul, backward, "Product")


@pytest.mark.parametrize(
    "otherwise, cause", [(lambda: (None, None), "missing"), (lambda: 1 / 0, "error")]
)
def test_a_rule_that_is_wrong_only_when_the_data_needs_no_gradient(otherwise, cause):
    w, x = nn.Parameter(tensor(5, 3, seed=1)), tensor(4, 5)
    right, wrong = product_that_asks_about(1, otherwise), product_that_asks_about(0, otherwise)
    assert gradcheck.check(lambda x: right(x, w), x).right == ["x", "parameter"]
    assert gradcheck.check(lambda x: wrong(x, w), x.clone().requires_grad_())
    result = gradcheck.blame(lambda x: wrong(x, w), x)
    assert [(f.input, f.cause) for f in result.findings] == [("parameter", cause)]
    assert "with a gradient for 'x' too" in str(result)
    assert cause == "error" or [culprit.name for culprit in result.culprits] == ["Product"]


@pytest.mark.parametrize("modes", [["forward"], ["reverse", "forward"]])
@RIGHT_AND_WRONG
def test_a_jvp_rule_that_is_wrong_only_when_the_data_has_no_tangent(is_right, verdict, modes):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.set_materialize_grads(False)
            context.x, context.w = x.detach(), w.detach()
            return x * w

        @staticmethod
        def backward(context, dy):
            return dy * context.w, dy * context.x

        @staticmethod
        def jvp(context, dx, dw):
            if dx is None:
                return context.x * dw * is_right
            return dx * context.w + (0 if dw is None else context.x * dw)

    w = nn.Parameter(tensor(5, seed=1))
    result = gradcheck.blame(lambda x: Product.apply(x, w), tensor(5), modes=modes)
    assert result.verdict == verdict
    assert [culprit.name for culprit in result.culprits] == ([] if is_right else ["Product"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tangents_that_differ_by_rounding_or_at_masked_entries_agree(dtype):
    layers = nn.LayerNorm(5), nn.Linear(5, 15), nn.Dropout(), nn.GELU(), nn.Linear(15, 3)
    model, x = nn.Sequential(*layers).to(getattr(torch, dtype)), tensor(4, 5, dtype=dtype)
    mask = torch.tensor([0, 0, -np.inf], dtype=x.dtype)
    result = gradcheck.check(lambda x: (model(x) + mask).log_softmax(-1), x, modes=["forward"])
    assert result.verdict == "pass"


def test_forward_mode_that_runs_only_without_the_checkpoint_gets_no_verdict():
    def model(x):
        return checkpoint(torch.sin, x, use_reentrant=True) * x.detach()

    x = tensor(3).requires_grad_()
    result = gradcheck.check(model, x, intended=["stop_gradient"], modes=["forward"])
    assert result.reason_code == "unsupported" and "As it was given" in result.reason


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("options", [{}, {"order": 1, "intended": ["stop_gradient"]}])
@RIGHT_AND_WRONG
def test_a_reentrant_checkpoint_of_the_first_block(is_right, verdict, options):
    stem, head = nn.Linear(4, 5), nn.Linear(5, 2)

    def model(x):
        y = head(checkpoint(stem, x, use_reentrant=not is_right).tanh())
        return y + y.detach() if options else y

    assert gradcheck.check(model, tensor(3, 4), **options).verdict == verdict


def rows_from(is_right):
    def backward(_, dy, x):
        return 2 * dy * x.as_strided(x.shape, x.stride(), x.storage_offset() if is_right else 0)

    return function_of(torch.square, backward)


@RIGHT_AND_WRONG
@pytest.mark.parametrize("rows", [6, 100_000], ids=["near", "far"])
@pytest.mark.parametrize("flag", ["none", "leaf", "computed"])
def test_a_slice_keeps_its_offset(flag, rows, is_right, verdict):
    x = tensor(rows, 5).requires_grad_(flag == "computed")[-4:]
    x = x.requires_grad_() if flag == "leaf" else x
    assert gradcheck.check(rows_from(is_right), x).verdict == verdict


@RIGHT_AND_WRONG
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_expanded_argument_keeps_its_strides(needs_gradient, is_right, verdict):
    def backward(_, dy, x):
        return 2 * dy * x * (1 if is_right or x.stride(0) else 0.5)

    x = tensor(1, 5).expand(4, 5).requires_grad_(needs_gradient)
    assert gradcheck.check(function_of(torch.square, backward), x).verdict == verdict


@RIGHT_AND_WRONG
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_tensor_that_is_passed_twice_is_one(needs_gradient, is_right, verdict):
    def backward(_, dy, a, b):
        return dy * b, dy * a if is_right or a.data_ptr() != b.data_ptr() else None

    x = tensor(4).requires_grad_(needs_gradient)
    result = gradcheck.check(lambda a, b: function_of(torch.mul, backward)(a, b), (x, x))
    assert result.verdict == verdict and len(result.right + result.findings) == 1


def test_a_tensor_that_is_passed_and_captured_is_one():
    x = tensor(4).requires_grad_()
    assert gradcheck.check(lambda a: a.sin() * x, x).right == ["a"]
    assert gradcheck.check(lambda a: a.sin() * x.detach(), x).verdict == "fail"


def test_each_argument_has_a_jacobian_of_its_own():
    x = tensor(2, dtype="float64")
    analytic, _ = gradcheck.compute_gradient(lambda a, b: a - b, [x, x])
    np.testing.assert_array_equal(analytic, [np.eye(2), -np.eye(2)])


class Tagged(torch.Tensor):
    def halved(self):
        return self * 0.5


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("modes", [["reverse"], ["forward"]])
def test_a_subclass_keeps_its_methods_and_attributes(needs_gradient, modes):
    x = tensor(4).as_subclass(Tagged).requires_grad_(needs_gradient)
    x.power = 3
    result = gradcheck.check(lambda x: x.halved() ** x.power, x, modes=modes)
    assert result and result.rounding is not None and not result.notes
    wrong = gradcheck.check(lambda x: x.halved() * x.detach(), x, modes=modes)
    assert wrong.verdict == "fail"


def hook_on_weight(layer, x, change):
    layer.weight.register_hook(change)


def hook_after_accumulation(layer, x, change):
    layer.weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", change(w.grad)))


def hook_on_module(layer, x, change):
    layer.register_full_backward_pre_hook(lambda _, gradients: (change(gradients[0]),))


def hook_on_argument(layer, x, change):
    x.requires_grad_().register_hook(change)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("limit, verdict", [(np.inf, "pass"), (0.5, "fail"), (1e3, "fail")])
@pytest.mark.parametrize("width", [5, 500])
@pytest.mark.parametrize(
    "place", [hook_on_weight, hook_after_accumulation, hook_on_module, hook_on_argument]
)
def test_a_hook_from_before_the_check_that_clips(place, width, limit, verdict):
    layer, x = nn.Linear(width, 2), tensor(8, width)
    place(layer, x, lambda gradient: gradient.clamp(-limit, limit))
    assert gradcheck.check(lambda x: layer(x).square().sum(), x).verdict == verdict


@RIGHT_AND_WRONG
@pytest.mark.parametrize("cut", ["stop", "sampler"])
def test_cutting_an_op_out_does_not_switch_the_compiler_off(cut, is_right, verdict):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, dy):
            factor = 3 if is_right or not torch.compiler.is_compiling() else 2
            return factor * context.saved_tensors[0] ** 2 * dy

    torch.compiler.reset()
    cube = torch.compile(lambda x: Cube.apply(x), backend="aot_eager")
    if cut == "stop":
        result = gradcheck.check(
            lambda x: cube(x) - x.detach(), tensor(6), intended=["stop_gradient"]
        )
    else:
        result = gradcheck.check(
            lambda x: cube(x) + torch.distributions.Gamma(x.exp(), 1.0).rsample(), tensor(6)
        )
    assert result.verdict == verdict


def test_a_value_that_changes_when_its_input_needs_a_gradient():
    def fused(x):
        return x.sin() if x.requires_grad else 1.01 * x.sin()

    (finding,) = gradcheck.check(fused, tensor(4)).findings
    assert (finding.cause, finding.kind) == ("value", "output")
    assert finding.numeric == pytest.approx(1.01 * finding.analytic)
    assert gradcheck.check(
        lambda x: x.sin() if x.requires_grad else x.double().sin().float(), tensor(4)
    )


def test_values_that_no_copy_can_give_get_no_verdict():
    x = tensor(4).requires_grad_()
    known = {id(x): 2.0}
    result = gradcheck.check(lambda a: a * known.get(id(a), 1.0), x)
    assert result.reason_code == "unsupported" and "on copies" in result.reason


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_group_norm_on_channels_last_memory(needs_gradient):
    x = tensor(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    norm, steeper = nn.GroupNorm(2, 4), function_of(torch.clone, lambda _, dy, x: 1.02 * dy)
    assert gradcheck.check(norm, x.requires_grad_(needs_gradient))
    assert gradcheck.check(norm, x, wrt=[norm])
    assert gradcheck.check(lambda x: steeper(norm(x)), x).verdict == "fail"


@pytest.mark.parametrize("is_reentrant", [False, True])
@RIGHT_AND_WRONG
def test_ops_are_cut_out_of_a_checkpointed_block(is_reentrant, is_right, verdict):
    table, ids = nn.Embedding(6, 3, padding_idx=0), torch.tensor([3, 1, 0, 0])
    rounded = function_of(torch.round, lambda _, dy, x: dy, "Rounded")

    def block(x):
        return (rounded(4 * x.sin()) * table(ids) * torch.rand(3)).tanh()

    def model(x):
        return checkpoint(block, x, use_reentrant=is_reentrant, preserve_rng_state=is_right)

    result = gradcheck.check(model, tensor(3).requires_grad_(), intended=["Rounded"])
    assert result.verdict == verdict
