"""The stand-ins for kernels that only a GPU runs.

On a CPU, their ops get kernels with the same limits: no float64, and bytes for the backward pass.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import gradcheck
from torch_training import steeper

aten = torch.ops.aten
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def assert_is_judged_finely(fn, args):
    result = gradcheck.check(fn, args)
    assert result and result.resolution < 1e-3 and result.rounding is not None, result
    assert not result.notes
    rule = steeper(1.02).apply
    assert gradcheck.check(lambda x, *rest: fn(rule(x), *rest), args).verdict == "fail"


@pytest.fixture
def on_the_cpu():
    """Gives ops a kernel for the time of one test."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, kernel: library.impl(name, kernel, "CPU")


def pulled(fn, inputs, cotangents):
    """Autograd is off inside a kernel, so the gradient is worked out in a thread of its own."""

    def pull():
        own = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(fn(*own), own, cotangents)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pull).result()


def attend(seed, rate, mask, q, k, v):
    assert q.dtype == torch.bfloat16
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    shares = (q.float() @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1)
    draws = torch.rand(shares.shape, generator=torch.Generator().manual_seed(int(seed)))
    return (shares * (draws >= rate) / (1 - rate) @ v).to(q.dtype)


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(on_the_cpu, rate, causal):
    seen = causal_lower_right(6, 10)._materialize() if causal else torch.ones(6, 10).bool()
    mask = torch.where(seen, 0, -torch.inf)

    def forward(q, k, v, rate=0.0, *_, **__):
        seed, unused = torch.randint(1 << 30, (2,)).unbind() if rate else torch.zeros(2).long()
        y, scratch = attend(seed, rate, mask, q, k, v), torch.zeros(q.shape[:-1])
        return y, scratch, None, None, 6, 10, seed.clone(), unused.clone(), q.new_empty(0)

    def backward(dy, q, k, v, *rest, **_):
        return pulled(functools.partial(attend, rest[8], rest[6], mask), (q, k, v), dy)

    on_the_cpu("_scaled_dot_product_flash_attention", forward)
    on_the_cpu("_scaled_dot_product_flash_attention_backward", backward)
    args = [torch.randn(2, *shape, 4).bfloat16() for shape in [(4, 6), (2, 10), (2, 10)]]
    flash = aten._scaled_dot_product_flash_attention
    assert_is_judged_finely(lambda *given: flash(*given, rate, causal)[0], args)


def test_efficient_attention_with_a_bias(on_the_cpu):
    def forward(q, k, v, bias, *_, **__):
        return attend(0, 0, bias, q, k, v), torch.zeros(1, 2, 32), torch.tensor(0), torch.tensor(0)

    def backward(dy, q, k, v, bias, *_, **__):
        return pulled(lambda q, k, v, bias: attend(0, 0, bias, q, k, v), (q, k, v, bias), dy)

    on_the_cpu("_scaled_dot_product_efficient_attention", forward)
    on_the_cpu("_scaled_dot_product_efficient_attention_backward", backward)
    args = list(torch.randn(4, 1, 2, 8, 8).bfloat16())
    assert_is_judged_finely(
        lambda *a: aten._scaled_dot_product_efficient_attention(*a, True)[0], args
    )


def as_bytes(*tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).view(torch.uint8)


@pytest.mark.parametrize("training", [True, False])
def test_the_batch_norm_of_cudnn(on_the_cpu, training):
    def forward(x, *rest):
        return *torch.native_batch_norm(x, *rest), as_bytes(x)

    def backward(x, dy, weight, *rest):
        *statistics, epsilon, reserve = rest
        saved = reserve.view(x.dtype).view(x.shape)
        return aten.native_batch_norm_backward(
            dy, saved, weight, *statistics, True, epsilon, [1] * 3
        )

    on_the_cpu("cudnn_batch_norm", forward)
    on_the_cpu("cudnn_batch_norm_backward", backward)
    mean, variance = torch.zeros(3), torch.ones(3)

    def normalise(*given):
        return aten.cudnn_batch_norm(*given, mean, variance, training, 0.1, 1e-5)[0]

    assert_is_judged_finely(normalise, [torch.randn(4, 3, 5), torch.randn(3), torch.randn(3)])
    assert not mean.any()


@pytest.mark.parametrize(
    "kind, mode, options",
    [
        (nn.LSTM, 2, {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
        (nn.GRU, 3, {"bias": False, "batch_first": True}),
        (nn.RNN, 1, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_recurrent_layers_of_cudnn(on_the_cpu, kind, mode, options):
    layer, x = kind(3, 4, **options), torch.randn(5, 5, 3)
    names, weights = zip(*layer.named_parameters(), strict=True)
    states = [torch.randn_like(last) for last in torch.utils._pytree.tree_leaves(layer(x)[1])]

    def run(x, *rest):
        start, own = rest[: len(states)], dict(zip(names, rest[len(states) :], strict=True))
        y, last = torch.func.functional_call(layer, own, (x, start if mode == 2 else start[0]))
        return y, *(last if mode == 2 else [last])

    def forward(x, weights, _, __, h, c, *rest):
        found = [*run(x, *[h, c][: len(states)], *weights), x.new_empty(0)][:3]
        return *found, as_bytes(x), x.new_zeros(1)

    def backward(x, weights, _, __, h, c, y, *rest):
        inputs, ends = [rest[-2].view(x.dtype).view(x.shape), *[h, c][: len(states)]], [y, *states]
        cotangents = [0 * end if u is None else u for u, end in zip(rest, ends, strict=False)]
        found = pulled(run, [*inputs, *weights], cotangents)
        return *[*found[: len(inputs)], None][:3], list(found[len(inputs) :])

    on_the_cpu("_cudnn_rnn", forward)
    on_the_cpu("_cudnn_rnn_backward", backward)
    sizes = mode, 4, layer.proj_size, layer.num_layers, layer.batch_first, 0.0, True
    stride = len(layer.all_weights[0])

    def recur(x, *own):
        h, c = [*states, None][:2]
        return aten._cudnn_rnn(x, own, stride, None, h, c, *sizes, layer.bidirectional, [], None)[
            :2
        ]

    assert_is_judged_finely(recur, [x, *(weight.detach().clone() for weight in weights)])


@on_a_gpu
@pytest.mark.parametrize("kernel", ["EFFICIENT", "FLASH", "CUDNN"])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.25}], ids=str)
def test_fused_attention(kernel, options):
    def fused(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            return scaled_dot_product_attention(q, k, v, **options)

    assert_is_judged_finely(fused, list(torch.randn(3, 1, 2, 16, 64, device="cuda").bfloat16()))


@on_a_gpu
@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(5), lambda: nn.LSTM(3, 4, 2)])
def test_layers_on_cudnn(make):
    assert_is_judged_finely(make().cuda(), [torch.randn(4, 5, 3, device="cuda")])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_a_gpu)])
def test_fused_dropout(device):
    x = torch.randn(40, 40, device=device).half()
    assert_is_judged_finely(lambda x: torch.native_dropout(x.sin(), 0.3, True)[0], [x])
