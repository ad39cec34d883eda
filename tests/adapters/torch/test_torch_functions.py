"""Functions of PyTorch's tensors: writes in place, views, cuts, custom functions and ops."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradcheck
from costs import cost, guards, within
from dialects import dialect
from inputs import normal

xp = dialect("torch")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def tensor(*shape, dtype="float32", seed=0):
    return xp.array(normal(*shape, seed=seed), dtype)


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def rows_in_a_loop(x):
    states = torch.zeros_like(x)
    for k in range(len(x)):
        states[k] = torch.tanh(x[k] + states[k - 1].clone())
    return states


def through_a_view(x):
    y = x * 2
    corner = y[:2, 1:]
    y.t()[1].mul_(3)
    y[1:] += x[:-1].sin()
    return corner.cos(), y


def out_argument(x):
    with torch.no_grad():
        scale = torch.add(torch.ones(4), 2, out=torch.empty(0))
    return x * scale.to(x)


def complex_parts(x):
    z = torch.complex(x.float(), x.float().sin())
    z.real.mul_(2)
    return (z * z.conj() + z).imag.to(x.dtype)


RIGHT = {
    "on_its_argument": lambda x: x.mul_(2).tanh_(),
    "rows_in_a_loop": rows_in_a_loop,
    "through_a_view": through_a_view,
    "out_argument": out_argument,
    "complex_parts": complex_parts,
    "as_strided": lambda x: x.sin().as_strided((3, 3), (2, 1), 1),
    "in_place_view": lambda x: x.exp().clone().unsqueeze_(0).transpose_(1, 2) ** 2,
    "index_put": lambda x: x.sin().index_put((torch.tensor([0, 0, 2]),), x[:3], accumulate=True),
    "boolean_mask": lambda x: x[x > 0.3] ** 2,
    "dropout": lambda x: functional.dropout(x.sin(), 0.5),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0].sin(),
    "checkpoint": lambda x: checkpoint(
        lambda h: functional.dropout(h.sin()), x, use_reentrant=False
    ),
    "reentrant": lambda x: checkpoint(lambda h: functional.dropout(h.sin()), x, use_reentrant=True),
    "vmap": torch.vmap(lambda row: row.softmax(0) * row),
    "inner_gradient": lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0] * x,
    "func_grad": lambda x: torch.func.grad(lambda v: v.tanh().sum())(x),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3),
    "named_tuple": lambda x: x.topk(2),
    "integer_division": lambda x: x * (torch.arange(4, device=x.device) / 3).to(x.dtype),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", RIGHT)
def test_a_twin_follows_it(name, dtype, device):
    x = tensor(5, 4, dtype=dtype).to(device)
    before, result = x.clone(), gradcheck.check(RIGHT[name], x)
    assert result and result.rounding is not None and torch.equal(x, before)
    assert gradcheck.check(lambda x: RIGHT[name](xp.steeper(x, 1.03).clone()), x).verdict == "fail"


def without_grad(x):
    with torch.no_grad():
        scale = x.std()
    return x / scale


def written_by_numpy(x):
    y = x * 1
    y.detach().numpy()[:] *= 2
    return y.sin()


CUTS = {
    "detach": lambda x: x / x.std().detach(),
    "data": lambda x: x / x.data.std(),
    "no_grad": without_grad,
    "item": lambda x: x / x.std().item(),
    "numpy": lambda x: x / torch.from_numpy(np.std(x.detach().numpy(), keepdims=True)),
    "tolist": lambda x: x * torch.tensor(x.tolist()),
    "bits": lambda x: x + (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
    "written_by_numpy": written_by_numpy,
    "inner_gradient": lambda x: torch.autograd.grad(x.sin().sum(), x)[0] * x,
}


@pytest.mark.parametrize("name", CUTS)
@guards("one difference", "probing first")
def test_a_cut_is_found_and_blamed_on_a_line(name):
    result = gradcheck.blame(CUTS[name], tensor(12, 20))
    assert result.verdict == "fail" and within(
        cost(result), 1400 if result.rounding is not None else 400
    )
    assert result.culprits[0].source.startswith(__file__)


@pytest.mark.parametrize("name", ["detach", "data", "no_grad"])
def test_a_cut_can_be_intended(name):
    assert gradcheck.check(CUTS[name], tensor(4, 5), intended=["stop_gradient"])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x**3

    @staticmethod
    def backward(context, dy):
        return dy * context.factor * context.saved_tensors[0] ** 2, None


def test_blame_names_a_function_with_its_line_and_cause():
    assert gradcheck.check(Cube.apply, (tensor(3), 3), order=3)
    (culprit,) = gradcheck.blame(lambda x: Cube.apply(x.sin(), 2).tanh(), tensor(3, 4)).culprits
    assert (culprit.name, culprit.cause) == ("Cube", "scale")
    assert culprit.source == line_of(Cube.backward, 0)


def filled_by_a_kernel(factor):
    """As an extension does it: no op shows how the results come about."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            y = x.clone()
            np.sin(x.numpy(force=True), out=y.numpy(force=True))
            return y

        @staticmethod
        def backward(context, dy):
            dx, x = torch.empty_like(dy), context.saved_tensors[0].numpy(force=True)
            np.multiply(factor * dy.numpy(force=True), np.cos(x), out=dx.numpy(force=True))
            return dx

    return lambda x: Kernel.apply(x * 2).tanh()


def test_a_kernel_that_writes_to_memory_is_an_opaque_op():
    result = gradcheck.check(filled_by_a_kernel(1.0), tensor(20, 30))
    assert result and result.rounding is not None
    (culprit,) = gradcheck.blame(filled_by_a_kernel(1.02), tensor(20, 30)).culprits
    assert (culprit.name, culprit.cause) == ("Kernel", "scale")


def custom_op(name, factor):
    @torch.library.custom_op(f"gradcheck_tests::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        assert x.dtype == torch.float32, "it has no other kernel"
        return torch.from_numpy(np.sin(x.numpy(force=True)))

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    if factor:
        op.register_autograd(
            lambda c, dy: dy * factor * c.saved_tensors[0].cos(), setup_context=save
        )
    return op


def test_a_custom_op_with_no_float64_kernel():
    right, wrong, x = custom_op("right", 1), custom_op("wrong", -1), tensor(6, 9)
    assert gradcheck.check(lambda x: right(x.exp()).tanh(), x)
    (culprit,) = gradcheck.blame(lambda x: right(wrong(x)), x).culprits
    assert (culprit.name, culprit.cause) == ("gradcheck_tests::wrong", "sign")
    assert gradcheck.check(lambda x: right(wrong(x)), x, intended=[wrong])
    assert gradcheck.check(custom_op("bare", None), x).findings[0].cause == "missing"


def test_a_hook_is_judged_blamed_and_taken_at_its_word():
    def halve(gradient):
        return gradient / 2

    def hooked(x, hook):
        hidden = x.sin()
        hidden.register_hook(hook)
        return hidden.exp()

    assert gradcheck.check(hooked, (tensor(4), lambda gradient: None))
    assert [c.name for c in gradcheck.blame(hooked, (tensor(4), halve)).culprits] == ["halve"]
    assert gradcheck.check(hooked, (tensor(4), halve), intended=[halve])
    with torch.device("cpu"):
        assert [c.name for c in gradcheck.blame(hooked, (tensor(4), halve)).culprits] == ["halve"]


def test_a_rule_that_writes_over_its_upstream_gradient_fails():
    tanh = xp.with_backward(torch.tanh, lambda _, dy, x: dy.mul_(1 - x.tanh() ** 2))
    assert gradcheck.check(tanh, tensor(4)).findings[0].cause == "overwritten"


def test_a_saved_tensor_that_is_written_over_is_a_failure():
    assert gradcheck.check(lambda x: x.exp().add_(1), tensor(3)).findings[0].cause == "error"


def test_a_rule_that_is_wrong_only_for_the_users_strides():
    def rule(_, dy, x):
        return dy * x.as_strided(x.shape, (x.shape[1], 1)).cos()

    sine = xp.with_backward(torch.sin, rule)
    assert gradcheck.check(sine, tensor(3, 4))
    assert gradcheck.check(sine, tensor(4, 3).t()).verdict == "fail"


def test_nests_and_sparse_tensors():
    matrix = torch.tensor([[0.0, 2.0], [3.0, 1.0]]).to_sparse()

    def fn(parts, adjacency):
        return {"y": torch.sparse.mm(adjacency, parts["a"]) * parts["b"][0], "n": 3}

    result = gradcheck.check(fn, ({"a": tensor(2, 3), "b": [tensor(3), 7]}, matrix))
    assert result and result.right == ["parts['a']", "parts['b'][0]", "adjacency"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_plays_no_part(mode):
    with mode():
        assert gradcheck.check(torch.tanh, tensor(3))
        assert not torch.is_grad_enabled()


def test_the_users_graph_and_gradients_are_left_alone():
    weight = tensor(3).requires_grad_()
    hidden = weight.exp()
    pending = (hidden * weight).sum()
    assert gradcheck.check(lambda x: x.sin() * hidden, hidden) and weight.grad is None
    assert gradcheck.check(lambda x: x * weight, tensor(3), modes=["reverse", "forward"])
    pending.backward()
    torch.testing.assert_close(weight.grad, weight.exp() * (1 + weight))


def test_a_backward_pass_that_draws_anew_does_not_pass():
    dropout = xp.with_backward(functional.dropout, lambda _, dy, x: functional.dropout(dy))
    assert gradcheck.check(dropout, tensor(5, 6)).verdict == "fail"


def test_running_out_of_memory_is_no_verdict():
    huge = xp.with_backward(torch.sin, lambda pull, dy, x: pull(dy) + torch.ones(1 << 50).sum())
    assert gradcheck.check(huge, tensor(3)).reason_code == "memory"


def test_the_time_limit_ends_a_loop():
    def endless(x):
        while True:
            x = -x

    assert gradcheck.check(endless, tensor(3), time_limit=0.01).reason_code == "time"


def test_compiled_against_eager():
    def fn(x):
        return x.sin() + (x - x.detach()) * (0.1 if torch.compiler.is_compiling() else 0)

    x = tensor(4)
    assert gradcheck.check_backends(lambda x: functional.dropout(x.sin()), x)
    assert gradcheck.check(fn, x)
    assert gradcheck.check_backends(fn, x).verdict == "fail"
    assert gradcheck.check(fn, x, backend="compile").verdict == "fail"


def test_a_check_with_no_meaning_here_is_refused():
    with pytest.raises(gradcheck.UsageError, match="no meaning in torch"):
        gradcheck.check_replicas(torch.tanh, tensor(4, 2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.quantile(x, 0.5, dim=1),  # it floors a rank that is a whole number
        lambda x: functional.threshold(8 * x, 4.3, -0.9),
        lambda x: functional.multilabel_margin_loss(x, torch.ones(5, 5, dtype=int)),
    ],
    ids=["quantile", "threshold", "flags_as_floats"],
)
def test_a_fault_is_found_before_an_op_that_chooses(fn):
    x = torch.randn(5, 5, generator=torch.Generator().manual_seed(0))
    assert gradcheck.check(fn, x)
    assert gradcheck.check(lambda x: fn(xp.steeper(x, 1.03)), x).verdict == "fail"


@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.03, "fail")])
def test_float_labels_that_lie_on_a_jump_hide_no_fault(factor, verdict):
    def loss(x, labels):
        return functional.hinge_embedding_loss(xp.steeper(x, factor), labels)

    given = torch.tensor([0.3, 2.0, -0.6]), torch.tensor([1.0, -1.0, -1.0])
    assert gradcheck.check(loss, given).verdict == verdict


@pytest.mark.parametrize("size", [7, 20])
def test_a_sampler_whose_points_lie_within_rounding_of_its_cells(size):
    image = tensor(1, 2, size, size)
    grid = functional.affine_grid(torch.eye(2, 3)[None], image.shape, align_corners=False)

    def sample(grid, factor=1.0):
        return functional.grid_sample(image, xp.steeper(grid, factor), align_corners=False)

    assert gradcheck.check(sample, grid).raise_for_verdict().rounding < 1e-4
    assert gradcheck.check(sample, grid, kwargs={"factor": 1.01}).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fine_staircase_has_no_slope_even_beside_one_of_its_jumps(dtype):
    x = xp.array(np.array([-8.5, 3.3, 0.0625]), dtype)
    assert gradcheck.check(lambda x: x.round(decimals=3), x).raise_for_verdict().zero


def test_complex_numbers_of_32_bits():
    assert gradcheck.check(lambda x: x.chalf(), tensor(3))
    assert gradcheck.check(lambda x: xp.steeper(x, 1.02).chalf(), tensor(3)).verdict == "fail"


@pytest.mark.parametrize(("least", "stops"), [(-100.0, []), (0.0, ["detach"])])
def test_a_clamp_behind_autograd_is_blamed_only_where_it_changes_something(least, stops):
    def guarded(x):
        y = x.sin()
        y.data.clamp_(min=least)
        y.register_hook(lambda gradient: 1.02 * gradient)
        return y.exp()

    names = [culprit.name for culprit in gradcheck.blame(guarded, tensor(3, 4)).culprits]
    assert names == [*stops, "<lambda>"]


def test_a_detached_tensor_stays_cut_after_a_write_that_changes_nothing():
    result = gradcheck.blame(lambda x: x * x.sin().detach().clamp_(min=-100), tensor(3, 4))
    assert [culprit.name for culprit in result.culprits] == ["detach"]


SCALES, ZERO_POINTS = torch.full([3], 0.1), torch.zeros(3, dtype=torch.int32)
QUANTISERS = {
    "numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
    "tensors": lambda x: torch.fake_quantize_per_tensor_affine(
        x, SCALES[0], ZERO_POINTS[0], -128, 127
    ),
    "channels": lambda x: torch.fake_quantize_per_channel_affine(
        x, SCALES, ZERO_POINTS, 0, -128, 127
    ),
    "learnable": lambda x: torch._fake_quantize_learnable_per_tensor_affine(
        x, SCALES[:1], torch.zeros(1), -128, 127
    ),
    "learnable_channels": lambda x: torch._fake_quantize_learnable_per_channel_affine(
        x, SCALES, torch.zeros(3), 0, -128, 127
    ),
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_fake_quantisation_is_taken_at_its_word_by_the_name_that_is_offered(name):
    def quantised(factor):
        return lambda x: QUANTISERS[name](xp.steeper(x.sin(), factor)).exp()

    intended = gradcheck.check(quantised(1.0), tensor(3, 4)).details["intended"]
    assert gradcheck.check(quantised(1.0), tensor(3, 4), intended=intended)
    result = gradcheck.blame(quantised(1.01), tensor(3, 4), intended=intended)
    assert [culprit.name for culprit in result.culprits] == ["planted"]
