"""Fused kernels in Triton. With no GPU they run under its interpreter."""

import importlib
import os

import pytest
import torch

import gradcheck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"):
    pytest.skip("PyTorch sees no GPU: set TRITON_INTERPRET=1", allow_module_level=True)
pytest.importorskip("triton", reason="`make field` installs it, on Linux")
kernels = importlib.import_module("triton_kernels")

SHAPES = {
    "rms_norm": [(3, 24), (24,)],
    "cross_entropy": [(4, 20)],
    "rotary": [(2, 4, 8), (2, 4, 8)],
    "attention": [(20, 16)] * 3,
}
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def call_of(name, fault=None, dtype=torch.float32):
    args = [torch.randn(shape).to(DEVICE, dtype) for shape in SHAPES[name]]
    labels = [torch.tensor([1, 5, 19, 0], device=DEVICE)] * (name == "cross_entropy")
    return getattr(kernels, name)(fault), args + labels


@TYPES
@pytest.mark.parametrize("name", SHAPES)
def test_a_right_kernel_passes_in_few_runs_and_leaves_its_arguments(name, dtype):
    fn, args = call_of(name, dtype=dtype)
    before = [tensor.clone() for tensor in args]
    result = gradcheck.check(fn, args).raise_for_verdict()
    assert result.runs["compare"] < 200 and all(map(torch.equal, args, before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_a_wrong_formula_fails(name, dtype):
    assert gradcheck.check(*call_of(name, "wrong", dtype)).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_a_right_kernel_passes_in_every_context(name, dtype):
    result = gradcheck.check_contexts(*call_of(name, dtype=dtype)).raise_for_verdict()
    assert result.details["contexts"]["strided_upstream"] == "pass"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name, context",
    [
        ("rms_norm", "strided_upstream"),
        ("rms_norm", "strided_inputs"),
        ("rms_norm", "frozen_inputs"),
        ("rms_norm", "reuse"),
        ("cross_entropy", "second_backward"),
        ("rotary", "unused_output"),
    ],
)
def test_a_fault_of_use_shows_in_its_context(name, context, dtype):
    result = gradcheck.check_contexts(*call_of(name, context, dtype), contexts=context)
    assert result.verdict == result.details["contexts"][context] == "fail"


@TYPES
@pytest.mark.parametrize(
    "name, cause, culprit",
    [("rotary", "overwritten", "Rotary"), ("attention", "unwritten", "Attention")],
)
def test_a_fault_of_memory_fails_every_check(name, cause, culprit, dtype):
    result = gradcheck.blame(*call_of(name, cause, dtype))
    assert [(each.name, each.cause) for each in result.culprits] == [(culprit, cause)]


class Block(torch.nn.Module):
    """One norm serves twice, and its second output goes into a `cat`."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.linear = norm, torch.nn.Linear(8, 8)
        self.gain = torch.nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        x = x + self.linear(self.norm(x, self.gain))
        return torch.cat([self.norm(x, self.gain), x], 1).tanh()


@pytest.mark.parametrize("fault", [None, "reuse", "strided_upstream"])
def test_in_a_model(fault):
    model, x = Block(kernels.rms_norm(fault)).to(DEVICE), torch.randn(2, 8, device=DEVICE)
    result = gradcheck.blame(model, x)
    assert [culprit.name for culprit in result.culprits] == ["Norm"] * bool(fault)
    assert fault or result and result.rounding is not None
