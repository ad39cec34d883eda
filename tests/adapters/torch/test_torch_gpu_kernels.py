"""The stand-ins for kernels that only a GPU runs."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import gradcheck
from gradcheck.adapters.torch.recording import attention
from torch_training import steeper

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_attention_is_what_pytorch_computes():
    q, k, v = (
        torch.randn(2, heads, 5, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)
    )
    (bias := torch.randn(5, 5, dtype=torch.float64))[1] = -torch.inf
    for mask, causal in [(None, True), (bias, False)]:
        expected = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
        given = {"query": q, "key": k, "value": v, "attn_bias": mask, "is_causal": causal}
        run, args = attention.stand_in(name := "_scaled_dot_product_efficient_attention", given)
        torch.testing.assert_close(run(*args), expected)
        cotangent = torch.randn_like(q)
        run, args = attention.stand_in(f"{name}_backward", {"grad_out": cotangent, **given})
        torch.testing.assert_close(run(*args), torch.autograd.grad(expected, (q, k, v), cotangent))


def assert_is_judged_finely(fn, args):
    result = gradcheck.check(fn, args)
    assert result and result.resolution < 1e-3, result
    rule = steeper(1.02).apply
    assert gradcheck.check(lambda x, *rest: fn(rule(x), *rest), args).verdict == "fail"


@on_a_gpu
@pytest.mark.parametrize("kernel", ["EFFICIENT", "FLASH", "CUDNN"])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention(kernel, causal):
    def attend(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            return scaled_dot_product_attention(q, k, v, is_causal=causal)

    assert_is_judged_finely(attend, list(torch.randn(3, 1, 2, 16, 64, device="cuda").bfloat16()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_a_gpu)])
def test_fused_dropout(device):
    x = torch.randn(40, 40, device=device).half()
    assert_is_judged_finely(lambda x: torch.native_dropout(x.sin(), 0.3, True)[0], [x])
