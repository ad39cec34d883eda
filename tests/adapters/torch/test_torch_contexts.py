"""The ways in which PyTorch programs use an op."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradcheck
from gradcheck.adapters.torch.running.strides import layouts_of
from gradcheck.frameworks.loading import load
from gradcheck.settings import CONTEXTS_OF
from kernel_faults import as_if_contiguous, product
from torch_kernels import RIGHT_AND_WRONG, function_of, tensor

CONTEXTS = CONTEXTS_OF["torch"]
TYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def arguments(dtype="float32"):
    return tensor(3, 4, dtype=dtype), tensor(4, dtype=dtype, seed=1)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_settings_name_the_contexts_that_there_are(name):
    assert set(load(name).contexts.ways) == set(CONTEXTS_OF[name])


@TYPES
def test_a_right_rule_passes_in_every_context(dtype):
    result = gradcheck.check_contexts(product(), arguments(dtype)).raise_for_verdict()
    assert result.details["contexts"] == dict.fromkeys(CONTEXTS, "pass")


@TYPES
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_fault_shows_in_its_context_alone(context, dtype):
    assert gradcheck.check(product(context), arguments(dtype))
    result = gradcheck.check_contexts(product(context), arguments(dtype))
    assert [name for name, state in result.details["contexts"].items() if state == "fail"] == [
        context
    ]
    assert {finding.mode for finding in result.findings} == {context}


@pytest.mark.parametrize(
    "read",
    [
        lambda dy: dy.as_strided(dy.shape, dy.stride(), 0),
        lambda dy: dy.as_strided(dy.shape, (dy.stride(0), 1)),
        lambda dy: as_if_contiguous(dy) if 0 in dy.stride() else dy,
        lambda dy: dy.view(-1).view(dy.shape),
    ],
    ids=["offset", "last stride", "expanded", "raises"],
)
def test_each_layout_of_the_upstream_gradient(read):
    double = function_of(lambda x: 2 * x, lambda _, dy, x: 2 * read(dy))
    result = gradcheck.check_contexts(double, tensor(3, 4), contexts="strided_upstream")
    assert result.verdict == "fail" and "the upstream gradient of 'output'" in str(result)


def test_every_layout_holds_the_values_and_has_room_for_a_wrong_kernel():
    for shape in [(), (5,), (1, 1), (2, 3, 4, 5)]:
        for layout in layouts_of(shape).values():
            values = torch.tensor(layout.fitting(tensor(*shape).numpy(force=True)))
            copy = layout.of(values)
            room = copy.untyped_storage().nbytes() // 4 - copy.storage_offset()
            assert torch.equal(copy, values) and room >= values.numel()
    assert len(layouts_of((2, 3, 4, 5))) == 10 and not layouts_of((0, 3))


def test_strided_labels():
    def picked(x, labels):
        return x.gather(1, as_if_contiguous(labels)[:, None])

    result = gradcheck.check_contexts(picked, (tensor(3, 4), torch.tensor([0, 3, 1])))
    assert result.details["contexts"]["strided_inputs"] == "fail"


def test_a_forward_pass_that_refuses_a_layout_misleads_nobody():
    result = gradcheck.check_contexts(lambda x: x.view(-1).sin(), tensor(3, 4))
    assert result and "it refuses 'x' transposed" in result.details["not_run"]["strided_inputs"]


@RIGHT_AND_WRONG
def test_check_tries_an_upstream_gradient_in_the_strides_of_the_output(is_right, verdict):
    def backward(_, dy, x):
        rows = dy.T.contiguous()  # no copy, if it is laid out as the output is
        return 2 * rows if is_right else rows.mul_(2).clone()

    result = gradcheck.blame(function_of(lambda x: (2 * x).T, backward), tensor(3, 4))
    assert result.verdict == verdict
    assert [(c.name, c.cause) for c in result.culprits] == [("Rule", "overwritten")] * (
        not is_right
    )


def twice_pulled(y, x):
    torch.autograd.grad(y.sum(), x, retain_graph=True)  # as in logging a gradient's norm
    return y


MODELS = {
    "reuse": lambda op, x, w: op(op(x, w)[1].tanh(), w)[0],
    "second_backward": lambda op, x, w: twice_pulled(op(x, w)[0], x),
    "unused_output": lambda op, x, w: op(x, w)[0].tanh(),
    "frozen_inputs": lambda op, x, w: op(x, torch.linspace(1, 2, 4))[0] + w,
    "strided_inputs": lambda op, x, w: op(x.T.contiguous().T, w)[0],
    "strided_upstream": lambda op, x, w: torch.cat([op(x, w)[0], x], 1).tanh(),
}


@pytest.mark.parametrize("context", MODELS)
def test_blame_names_the_rule_in_a_model_that_meets_its_fault(context):
    args = [x.requires_grad_() for x in arguments()]
    right, wrong = product(), product(context)
    assert gradcheck.check(lambda x, w: MODELS[context](right, x, w), args)
    (culprit,) = gradcheck.blame(lambda x, w: MODELS[context](wrong, x, w), args).culprits
    assert culprit.name == "Product" and "kernel_faults.py" in culprit.source


def test_a_rule_is_not_blamed_for_a_context_that_the_model_does_not_have():
    op = product("second_backward")
    result = gradcheck.blame(lambda x, w: op(x, w)[1] * x.max().item(), arguments())
    assert result.findings and "Product" not in [culprit.name for culprit in result.culprits]


class Cached(nn.Linear):
    """It keeps its transposed weight, for as long as `key` says that this is the same."""

    def __init__(self, key):
        super().__init__(4, 3)
        self.key, self.seen = key, None

    def forward(self, x):
        if self.seen != self.key(self.weight):
            self.seen, self.copy = self.key(self.weight), self.weight.detach().T.clone()
        return function_of(lambda x, _: x @ self.copy, lambda _, dy, x, w: (dy @ w, dy.T @ x))(
            x, self.weight
        )


@pytest.mark.parametrize("key, state", [(id, "fail"), (lambda w: w._version, "pass")])
def test_a_cache_meets_an_update(key, state):
    result = gradcheck.check_contexts(Cached(key), tensor(2, 4), contexts="reuse")
    assert result.details["contexts"] == {"reuse": state}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


RIGHT_MODELS = {
    "convolution": lambda: (
        nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
        ),
        tensor(3, 2, 6, 6),
    ),
    "transformer": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.0).eval(), tensor(5, 2, 8)),
    "recurrent": lambda: (nn.LSTM(3, 4, 2), tensor(5, 2, 3)),
    "checkpoint": lambda: (Checkpointed(nn.Linear(4, 4), nn.GroupNorm(2, 4)), tensor(3, 4)),
    "tokens": lambda: (
        nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4)),
        torch.arange(6).view(2, 3),
    ),
    "in place": lambda: (lambda x: functional.relu(x.mul_(2), inplace=True), tensor(3, 4)),
    "power iteration": lambda: (
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
        tensor(3, 4),
    ),
    "compiled": lambda: (
        torch.compile(
            nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), backend="aot_eager"
        ),
        tensor(3, 4),
    ),
    "singular if expanded": lambda: (torch.linalg.inv, tensor(3, 3, dtype="float64")),
}


@pytest.mark.parametrize("name", RIGHT_MODELS)
def test_right_models_pass_and_are_left_as_they_were(name):
    model, x = RIGHT_MODELS[name]()
    tensors = (
        [x, *model.state_dict(keep_vars=True).values()] if isinstance(model, nn.Module) else [x]
    )
    before = [(t.detach().clone(), t.requires_grad) for t in tensors]
    stream = torch.get_rng_state()
    gradcheck.check_contexts(model, x).raise_for_verdict()
    for now, (values, flag) in zip(tensors, before, strict=True):
        assert torch.equal(now, values) and now.requires_grad == flag and now.grad is None
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_context_of_another_framework_is_listed_as_not_run():
    result = gradcheck.check_contexts(torch.sin, tensor(3), contexts=["reuse", "saved_model"])
    assert result and "PyTorch has no such context" in result.details["not_run"]["saved_model"]


@pytest.mark.parametrize("size", [1e-9, 1e-12, 1e-41])
def test_an_output_with_a_faint_gradient_beside_one_with_a_large_one(size):
    result = gradcheck.check_contexts(
        lambda x: (x.sin(), size * x.exp()), tensor(8), contexts="unused_output"
    )
    assert result.details["contexts"]["unused_output"] != "fail"


def test_only_an_op_that_really_draws_keeps_the_inputs_from_being_strided():
    def attend(q, rate):
        return functional.scaled_dot_product_attention(q, q, q, dropout_p=rate)

    results = [gradcheck.check_contexts(attend, (tensor(1, 2, 3, 4), rate)) for rate in (0, 0.5)]
    assert [result.details["contexts"]["strided_inputs"] for result in results] == [
        "pass",
        "not run",
    ]
