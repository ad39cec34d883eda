"""What a function's own type costs is measured op by op, and row by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

from dialects import NAMES, dialect
from gradcheck import check
from inputs import normal

every_framework = pytest.mark.parametrize("d", [dialect(name) for name in NAMES], ids=NAMES)


def with_an_outlier(rows, size):
    x = normal(rows, 8)
    x[3, 2] = size
    return x


def length_with_a_narrow_rule(d):
    def forward(x):
        wide = d.cast(x, d.float32)
        return d.cast(d.sqrt(d.sum(wide * wide, -1, True)), x.dtype)

    return d.with_backward(forward, lambda _, dy, x: dy * x * d.rsqrt(d.sum(x * x, -1, True)))


@every_framework
@pytest.mark.parametrize("rows", [4, 2000])
def test_a_rule_that_overflows_in_one_row(d, rows):
    length = length_with_a_narrow_rule(d)
    result = check(length, d.array(with_an_outlier(rows, 300), "float16"))
    assert result.reason_code == "noise" and "overflows" in result.reason
    assert "custom gradient" in result.reason
    assert check(length, d.array(with_an_outlier(rows, 200), "float16"))


def test_a_lost_row_shows_although_only_weights_are_checked():
    x, mixing = torch.tensor(with_an_outlier(64, 300)).half(), torch.eye(8).half()
    length = length_with_a_narrow_rule(dialect("torch"))
    assert check(lambda w: length(x @ w), mixing).verdict == "inconclusive"


@every_framework
def test_a_row_that_the_forward_pass_loses(d):
    def normalised(x):
        return x * d.rsqrt(d.mean(x * x, -1, True) + 1e-3)

    assert "overflows" in check(normalised, d.array(with_an_outlier(16, 300), "float16")).reason
    assert check(normalised, d.array(with_an_outlier(16, 300), "bfloat16"))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_stock_rule_of_jax_that_gives_zeros(transform):
    if jax.grad(jnp.arcsinh)(jnp.float16(300)):
        pytest.skip("this release of JAX has mended the rule")
    result = check(transform(jnp.arcsinh), jnp.full(3, 300, "float16"))
    assert result.verdict == "inconclusive" and result.rounding == 1
    assert check(transform(jnp.arcsinh), jnp.full(3, 200, "float16"))


@every_framework
@pytest.mark.parametrize("offset, verdict", [(1.0, "pass"), (2e6, "inconclusive")])
def test_a_rule_that_cancels_in_one_row(d, offset, verdict):
    offsets = np.ones((50, 1))
    offsets[7] = offset

    def backward(_, dy, x):
        return dy * ((d.cos(x) + d.like(x, offsets)) - d.like(x, offsets))

    x = d.array(normal(50, 6), "float32")
    assert check(d.with_backward(d.sin, backward), x).verdict == verdict


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows, verdict", [(200, "pass"), (400, "inconclusive")])
def test_a_sum_that_stalls_at_256(rows, verdict, seed):
    x = tf.constant(normal(rows, 4), tf.bfloat16)

    def loss(bias):
        return tf.reduce_sum(tf.cast(tf.nn.bias_add(x, bias), tf.float32))

    result = check(loss, tf.ones(4, tf.bfloat16), seed=seed)
    assert result.verdict == verdict and (result or "'BiasAddGrad' loses 36%" in result.reason)


@every_framework
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_terms_that_cancel_and_units_that_saturate_are_no_loss(d, dtype):
    def block(x):
        shifted = 3 * x - d.max(3 * x, -1, True)
        return d.layer_norm(d.tanh(4 * x)) + d.exp(shifted) / d.sum(d.exp(shifted), -1, True)

    assert check(block, d.array(normal(300, 16), dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kept, verdict", [(20_000, "fail"), (20_003, "pass")])
def test_a_few_entries_that_only_the_compiled_run_drops(dtype, kept, verdict):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, dy):
            dx = 2 * context.saved_tensors[0] * dy
            return dx * (torch.arange(len(dx)) < kept) if torch.compiler.is_compiling() else dx

    x = torch.tensor(normal(20_003)).to(dtype)
    x[-3:] = 0.5
    compiled = torch.compile(lambda x: Square.apply(x), backend="aot_eager")
    assert check(compiled, x).verdict == verdict
