"""Functions with right gradients, half of them hard to measure, and faults to plant in each.

The labels are model-labelled: TensorFlow's gradient is taken as right at these generic points.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

import planted
from planted import layer_norm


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


def fixed(x, *shape):
    return tf.constant(np.random.default_rng(7).normal(size=shape), x.dtype)


def positive_definite(a):
    return tf.matmul(a, a, transpose_b=True) + tf.eye(a.shape[-1], dtype=a.dtype)


def attention(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 2) @ x


def recurrent(x):
    state = tf.zeros_like(x[0])
    for row in tf.unstack(x):
        state = tf.tanh(row + tf.linalg.matvec(fixed(x, 4, 4) / 2, state))
    return state


def through_float32(fn):
    return lambda x: tf.cast(fn(tf.cast(x, tf.float32)), x.dtype)


def fused_batch_norm(x):
    return tf.compat.v1.nn.fused_batch_norm(x, [1.5, 0.5], [0.0, 1.0])[0]


def convolve(x):
    return tf.nn.conv2d(x, fixed(x, 3, 3, 2, 2), 1, "SAME")


def cross_entropy(x):
    return tf.nn.sparse_softmax_cross_entropy_with_logits([1, 0, 3], x)


F = Function
ORDINARY = [
    F("tanh", tf.tanh, normal(3, 4)),
    F("sigmoid", tf.sigmoid, normal(3, 4)),
    F("exp", tf.exp, normal(8)),
    F("log", tf.math.log, uniform(0.5, 3, 8)),
    F("erf", tf.math.erf, normal(8)),
    F("lgamma", tf.math.lgamma, uniform(2, 5, 6)),
    F("gelu", tf.nn.gelu, normal(10)),
    F("softplus", tf.nn.softplus, normal(10)),
    F("cube", lambda x: x**3, normal(7)),
    F("softmax", tf.nn.softmax, normal(3, 5)),
    F("log_softmax", tf.nn.log_softmax, normal(3, 5)),
    F("logsumexp", lambda x: tf.reduce_logsumexp(x, 1), normal(3, 5)),
    F("cross_entropy", cross_entropy, normal(3, 5)),
    F("layer_norm", layer_norm, normal(3, 8)),
    F("l2_normalize", lambda x: tf.nn.l2_normalize(x, 1), normal(3, 4)),
    F("matmul", lambda x: x @ fixed(x, 4, 3), normal(2, 4)),
    F("gram", lambda x: tf.matmul(x, x, transpose_a=True), normal(4, 3)),
    F("inverse", lambda x: tf.linalg.inv(positive_definite(x)), normal(3, 3)),
    F("logdet", lambda x: tf.linalg.logdet(positive_definite(x)), normal(3, 3)),
    F("cholesky", lambda x: tf.linalg.cholesky(positive_definite(x)), normal(3, 3)),
    F("singular_values", lambda x: tf.linalg.svd(x, compute_uv=False), normal(4, 3)),
    F("convolution", convolve, normal(1, 4, 4, 2)),
    F("max_pool", lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"), normal(1, 4, 4, 2)),
    F("cumsum", tf.cumsum, normal(12)),
    F("cumprod", tf.math.cumprod, uniform(0.5, 1.5, 6)),
    F("gather", lambda x: tf.gather(x * x, [0, 2, 2, 1]), normal(3, 2)),
    F("sort", lambda x: tf.sort(x) ** 2, normal(9)),
    F("variance", lambda x: tf.math.reduce_variance(x, 1), normal(3, 6)),
    F("attention", attention, normal(3, 4)),
    F("recurrent", recurrent, normal(4, 4)),
    F("spectrum", lambda x: tf.abs(tf.signal.rfft(x)), normal(8)),
    F("mean_of_squares", lambda x: tf.reduce_mean(x * x), normal(20, 10)),
    F("wide_layer_norm", layer_norm, normal(6, 50)),
]
HARD = [
    F("tiny_log", tf.math.log, uniform(1e-6, 3e-6, 6)),
    F("tiny_reciprocal", lambda x: 1 / x, near(0, 1e-6, 6)),
    F("tiny_sqrt", tf.sqrt, uniform(1e-6, 3e-6, 6)),
    F("tiny_cosine_plus_sine", lambda x: tf.cos(x) + tf.sin(x), normal(6, scale=1e-6)),
    F("tiny_normalize", lambda x: x / tf.norm(x), normal(6, scale=1e-6)),
    F("tiny_softmax", tf.nn.softmax, normal(2, 4, scale=1e-6)),
    F("huge_square", tf.square, normal(6, scale=1e6)),
    F("huge_log", tf.math.log, uniform(1e6, 3e6, 6)),
    F("huge_layer_norm", layer_norm, normal(2, 6, scale=1e6)),
    F("huge_norm", tf.norm, normal(6, scale=1e6)),
    F("faint_tanh", lambda x: 1e-7 * tf.tanh(x), normal(8)),
    F("faint_tail", lambda x: tf.sigmoid(x), uniform(-17, -15, 6)),
    F("faint_softmax", lambda x: 1e-7 * tf.nn.softmax(x), normal(2, 4)),
    F("offset_output", lambda x: 1000 + x * x, uniform(1, 3, 6)),
    F("offset_sine", tf.sin, normal(6, offset=1000)),
    F("offset_layer_norm", layer_norm, normal(2, 8, offset=1000)),
    F("offset_softmax", tf.nn.softmax, normal(2, 4, offset=1000)),
    F("offset_variance", tf.math.reduce_variance, normal(8, offset=1000)),
    F("edge_asin", tf.asin, near(1, 1e-3, 6, sides=(-1,))),
    F("edge_acosh", tf.acosh, near(1, 1e-3, 6, sides=(1,))),
    F("edge_atanh", tf.atanh, near(1, 1e-3, 6, sides=(-1,))),
    F("edge_log1p", tf.math.log1p, near(-1, 1e-3, 6, sides=(1,))),
    F("pole_tan", tf.tan, near(np.pi / 2, 1e-2, 6)),
    F(
        "kink_relu",
        tf.nn.relu,
        lambda rng: np.array([1, -1, 1, 1, -1]) * rng.uniform(1, 3, 5) * 1e-4,
    ),
    F("kink_abs", tf.abs, near(0, 1e-5, 6)),
    F("kink_shifted_abs", lambda x: tf.abs(x - 1), near(1, 1e-3, 6)),
    F("kink_maximum", lambda x: tf.reduce_max(x, 1), normal(3, 4, scale=1e-2, offset=1)),
    F("kink_leaky_sum", lambda x: tf.reduce_sum(tf.nn.leaky_relu(x)), near(0, 1e-3, 8)),
    F("jump_fraction", lambda x: (x - tf.floor(x)) ** 2 + x, near(2, 1e-2, 6)),
    F("fast_sine", lambda x: tf.sin(200 * x), normal(6)),
    F("faster_sine", lambda x: tf.sin(1000 * x), normal(6, scale=0.1)),
    F("chirp", lambda x: tf.sin(1 / x), uniform(0.02, 0.05, 6)),
    F("steep_sigmoid", lambda x: tf.sigmoid(500 * x), normal(6, scale=2e-3)),
    F("mixed_scales", tf.math.log, lambda rng: 10.0 ** rng.uniform(-6, 6, 8)),
    F("large_exp", tf.exp, uniform(20, 40, 6)),
    F("inner_float32", through_float32(tf.tanh), normal(8), single=True),
    F("hidden_float32", lambda x: tf.sin(through_float32(tf.exp)(x)) * x, normal(6), single=True),
    F("fused_batch_norm", through_float32(fused_batch_norm), normal(2, 2, 2, 2), single=True),
    F("resize", lambda x: tf.image.resize(x, (5, 4)), normal(1, 3, 3, 1), single=True),
]
FUNCTIONS = ORDINARY + HARD

# The causes that are true of each fault. "unknown" is never wrong.
CAUSES = {
    "scale": {"scale"},
    "sign": {"sign"},
    "entry": set(),
    "dropped": {"missing"},
    "ignores_upstream": {"upstream", "missing"},  # a softmax pulls a constant back to zero
    "unsigned_upstream": {"upstream"},
}


def variants(function, dtype, seed):
    """The input, and the right function and each faulty one by name."""
    rng = np.random.default_rng(seed)
    x, fn = function.draw(rng).astype(dtype), function.fn
    source = tf.constant(x)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(source)
        y = fn(source)
    # Plant faults where the slope matters: at a random entry among the larger ones.
    upstream = tf.constant(rng.normal(size=y.shape), y.dtype)
    gradient = np.abs(tf.convert_to_tensor(tape.gradient(y, source, upstream))).ravel()
    column = int(rng.choice(np.flatnonzero(gradient >= gradient.max() / 10)))
    row = int(rng.integers(y.shape.num_elements()))
    small = 5e-3 if function.single or dtype == "float32" else 2e-6
    return x, {
        "right": fn,
        "scale": planted.scaled(fn, 1 + small),
        "sign": planted.scaled(fn, -1),
        "entry": planted.one_wrong_entry(fn, row, column, 0.1 * gradient.max()),
        "dropped": planted.dropped(fn, x.shape, np.unravel_index(column, x.shape)),
        "ignores_upstream": planted.ignoring_upstream(fn),
        "unsigned_upstream": planted.unsigned_upstream(fn),
    }
