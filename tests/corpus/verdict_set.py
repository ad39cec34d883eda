"""Functions with right gradients, half of them hard to measure, and faults to plant in each.

The labels are model-labelled: each framework's gradient is taken as right at these generic points.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dialects import dialect


@dataclass(frozen=True)
class Function:
    name: str
    fn: Callable
    draw: Callable
    single: bool = False  # works in float32 whatever its input is


def normal(*shape, scale=1.0, offset=0.0):
    return lambda rng: rng.normal(size=shape) * scale + offset


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def near(point, distance, *shape, sides=(-1, 1)):
    return lambda rng: point + rng.choice(sides, shape) * distance * rng.uniform(1, 3, shape)


@functools.cache
def functions_in(framework):
    xp, F = dialect(framework), Function

    def fixed(x, *shape):
        return xp.like(x, np.random.default_rng(7).normal(size=shape))

    def positive_definite(a):
        return a @ xp.transpose(a) + xp.like(a, np.eye(a.shape[-1]))

    def attention(x):
        return xp.softmax(x @ xp.transpose(x) / 2) @ x

    def recurrent(x):
        state = xp.zeros_like(x[:1])
        for k in range(x.shape[0]):
            state = xp.tanh(x[k] + state @ fixed(x, 4, 4) / 2)
        return state

    def through_float32(fn):
        return lambda x: xp.cast(fn(xp.cast(x, xp.float32)), x.dtype)

    def batch_norm(x):
        return xp.batch_norm(x, [1.5, 0.5], [0.0, 1.0])

    ordinary = [
        F("tanh", xp.tanh, normal(3, 4)),
        F("sigmoid", xp.sigmoid, normal(3, 4)),
        F("exp", xp.exp, normal(8)),
        F("log", xp.log, uniform(0.5, 3, 8)),
        F("erf", xp.erf, normal(8)),
        F("lgamma", xp.lgamma, uniform(2, 5, 6)),
        F("gelu", xp.gelu, normal(10)),
        F("softplus", xp.softplus, normal(10)),
        F("cube", lambda x: x**3, normal(7)),
        F("softmax", xp.softmax, normal(3, 5)),
        F("log_softmax", xp.log_softmax, normal(3, 5)),
        F("logsumexp", lambda x: xp.logsumexp(x, 1), normal(3, 5)),
        F("cross_entropy", lambda x: xp.cross_entropy(x, [1, 0, 3]), normal(3, 5)),
        F("layer_norm", xp.layer_norm, normal(3, 8)),
        F("l2_normalize", lambda x: x * xp.rsqrt(xp.sum(x * x, 1, True)), normal(3, 4)),
        F("matmul", lambda x: x @ fixed(x, 4, 3), normal(2, 4)),
        F("gram", lambda x: xp.transpose(x) @ x, normal(4, 3)),
        F("inverse", lambda x: xp.inv(positive_definite(x)), normal(3, 3)),
        F("logdet", lambda x: xp.logdet(positive_definite(x)), normal(3, 3)),
        F("cholesky", lambda x: xp.cholesky(positive_definite(x)), normal(3, 3)),
        F("singular_values", lambda x: xp.singular_values(x), normal(4, 3)),
        F("convolution", lambda x: xp.convolve(x, fixed(x, 3, 3, 2, 2)), normal(1, 4, 4, 2)),
        F("max_pool", lambda x: xp.max_pool(x), normal(1, 4, 4, 2)),
        F("cumsum", xp.cumsum, normal(12)),
        F("cumprod", xp.cumprod, uniform(0.5, 1.5, 6)),
        F("gather", lambda x: xp.take(x * x, [0, 2, 2, 1]), normal(3, 2)),
        F("sort", lambda x: xp.sort(x) ** 2, normal(9)),
        F("variance", lambda x: xp.variance(x, 1), normal(3, 6)),
        F("attention", attention, normal(3, 4)),
        F("recurrent", recurrent, normal(4, 4)),
        F("spectrum", lambda x: xp.abs(xp.rfft(x)), normal(8)),
        F("mean_of_squares", lambda x: xp.mean(x * x), normal(20, 10)),
        F("wide_layer_norm", xp.layer_norm, normal(6, 50)),
    ]
    hard = [
        F("tiny_log", xp.log, uniform(1e-6, 3e-6, 6)),
        F("tiny_reciprocal", lambda x: 1 / x, near(0, 1e-6, 6)),
        F("tiny_sqrt", xp.sqrt, uniform(1e-6, 3e-6, 6)),
        F("tiny_cosine_plus_sine", lambda x: xp.cos(x) + xp.sin(x), normal(6, scale=1e-6)),
        F("tiny_normalize", lambda x: x / xp.norm(x), normal(6, scale=1e-6)),
        F("tiny_softmax", xp.softmax, normal(2, 4, scale=1e-6)),
        F("huge_square", xp.square, normal(6, scale=1e6)),
        F("huge_log", xp.log, uniform(1e6, 3e6, 6)),
        F("huge_layer_norm", xp.layer_norm, normal(2, 6, scale=1e6)),
        F("huge_norm", xp.norm, normal(6, scale=1e6)),
        F("faint_tanh", lambda x: 1e-7 * xp.tanh(x), normal(8)),
        F("faint_tail", lambda x: xp.sigmoid(x), uniform(-17, -15, 6)),
        F("faint_softmax", lambda x: 1e-7 * xp.softmax(x), normal(2, 4)),
        F("offset_output", lambda x: 1000 + x * x, uniform(1, 3, 6)),
        F("offset_sine", xp.sin, normal(6, offset=1000)),
        F("offset_layer_norm", xp.layer_norm, normal(2, 8, offset=1000)),
        F("offset_softmax", xp.softmax, normal(2, 4, offset=1000)),
        F("offset_variance", xp.variance, normal(8, offset=1000)),
        F("edge_asin", xp.asin, near(1, 1e-3, 6, sides=(-1,))),
        F("edge_acosh", xp.acosh, near(1, 1e-3, 6, sides=(1,))),
        F("edge_atanh", xp.atanh, near(1, 1e-3, 6, sides=(-1,))),
        F("edge_log1p", xp.log1p, near(-1, 1e-3, 6, sides=(1,))),
        F("pole_tan", xp.tan, near(np.pi / 2, 1e-2, 6)),
        F(
            "kink_relu",
            xp.relu,
            lambda rng: np.array([1, -1, 1, 1, -1]) * rng.uniform(1, 3, 5) * 1e-4,
        ),
        F("kink_abs", xp.abs, near(0, 1e-5, 6)),
        F("kink_shifted_abs", lambda x: xp.abs(x - 1), near(1, 1e-3, 6)),
        F("kink_maximum", lambda x: xp.max(x, 1), normal(3, 4, scale=1e-2, offset=1)),
        F("kink_leaky_sum", lambda x: xp.sum(xp.leaky_relu(x)), near(0, 1e-3, 8)),
        F("jump_fraction", lambda x: (x - xp.floor(x)) ** 2 + x, near(2, 1e-2, 6)),
        F("fast_sine", lambda x: xp.sin(200 * x), normal(6)),
        F("faster_sine", lambda x: xp.sin(1000 * x), normal(6, scale=0.1)),
        F("chirp", lambda x: xp.sin(1 / x), uniform(0.02, 0.05, 6)),
        F("steep_sigmoid", lambda x: xp.sigmoid(500 * x), normal(6, scale=2e-3)),
        F("mixed_scales", xp.log, lambda rng: 10.0 ** rng.uniform(-6, 6, 8)),
        F("large_exp", xp.exp, uniform(20, 40, 6)),
        F("inner_float32", through_float32(xp.tanh), normal(8), single=True),
        F(
            "hidden_float32",
            lambda x: xp.sin(through_float32(xp.exp)(x)) * x,
            normal(6),
            single=True,
        ),
        F("fused_batch_norm", through_float32(batch_norm), normal(2, 2, 2, 2), single=True),
        F("resize", lambda x: xp.resize(x, (5, 4)), normal(1, 3, 3, 1), single=True),
    ]
    return ordinary + hard


# The causes that are true of each fault. "unknown" is never wrong.
CAUSES = {
    "scale": {"scale"},
    "sign": {"sign"},
    "entry": set(),
    "dropped": {"missing"},
    "ignores_upstream": {"upstream", "missing"},  # a softmax pulls a constant back to zero
    "unsigned_upstream": {"upstream"},
}


def variants(function, dtype, seed, framework="tensorflow"):
    """The input, and the right function and each faulty one by name."""
    xp, rng = dialect(framework), np.random.default_rng(seed)
    x, fn = function.draw(rng).astype(dtype), function.fn
    with xp.in_type_of(x):
        y = fn(source := xp.tensor(x))
        # Plant faults where the slope matters: at a random entry among the larger ones.
        gradient = xp.pull(fn, source, xp.like(y, rng.normal(size=tuple(y.shape))))
    gradient = np.abs(xp.numbers(gradient)).ravel()
    column = int(rng.choice(np.flatnonzero(gradient >= gradient.max() / 10)))
    row = int(rng.integers(math.prod(y.shape)))
    small = 5e-3 if function.single or dtype == "float32" else 2e-6
    return x, {
        "right": fn,
        "scale": xp.scaled(fn, 1 + small),
        "sign": xp.scaled(fn, -1),
        "entry": xp.one_wrong_entry(fn, row, column, 0.1 * gradient.max()),
        "dropped": xp.dropped(fn, x.shape, np.unravel_index(column, x.shape)),
        "ignores_upstream": xp.ignoring_upstream(fn),
        "unsigned_upstream": xp.unsigned_upstream(fn),
    }
