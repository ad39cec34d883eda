"""Real float32 models: verdicts, culprits, and what the replay must not be fooled by."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import MODELS, application, fit_statistics, seeded, transformer

from costs import cost, guards, within
from gradcheck import blame, check
from inputs import normal
from planted import dropped_weight, scaled, spoiled_layer, steeper

TRAINING = {"kwargs": {"training": True}}


LIGHT = {name: MODELS[name] for name in ("relu_stack", "masked_lstm", "unet")}


LIGHT["transformer"] = functools.partial(transformer, depth=2)


@pytest.mark.parametrize("name", LIGHT)
@pytest.mark.one_in(2)
def test_a_model_passes_and_one_steep_layer_is_named(name):
    model, x = LIGHT[name](seed=1)
    right = check(model, x)
    assert right and right.resolution <= 1e-3
    weighted = [layer for layer in model.layers if layer.trainable_weights]
    layer = weighted[len(weighted) // 2]
    with spoiled_layer(layer):
        (culprit,) = blame(model, x, **TRAINING).culprits
    assert (culprit.path, culprit.cause) == (f"{model.name}/{layer.name}", "scale")
    assert "planted.py" in culprit.source
    with dropped_weight(weight := layer.trainable_weights[0]):
        assert [finding.input for finding in check(model, x, **TRAINING).findings] == [weight.path]


@guards("built-in rules")
def test_a_fault_that_reaches_faint_weights_is_traced_in_the_strong_ones():
    model, x = transformer(seed=100)  # the first block's queries and keys have faint gradients
    with spoiled_layer(next(layer for layer in model.layers if layer.name.startswith("dense"))):
        result = check(model, x, **TRAINING)
    assert result.verdict == "fail" and within(cost(result), 130)


@pytest.mark.long
def test_statistics_that_were_never_fitted_are_no_failure_and_fitted_ones_pass():
    model, x = application("MobileNetV2")
    result = check(model, x)
    assert result or "activations vanish" in result.reason and "fit the batch-norm" in result.reason
    fit_statistics(model, x)
    assert check(model, x).resolution <= 1e-3


@pytest.mark.parametrize("width", [8, 64])  # every entry, and probes
def test_a_model_whose_softmax_has_saturated_is_not_passed(width):
    start = keras.initializers.GlorotUniform(seed=0)
    hidden = keras.layers.Dense(width, "relu", kernel_initializer=start)
    model = keras.Sequential([hidden, keras.layers.Dense(3, "softmax", kernel_initializer=start)])
    x = normal(4, width, dtype="float32")
    assert check(model, x)
    with spoiled_layer(hidden):
        assert check(model, x).verdict == "fail"
        result = check(model, x * 1e5)
    assert result.verdict == "inconclusive" and "saturated" in result.reason


def test_weights_may_have_a_higher_derivative_that_is_zero():
    layer = keras.layers.Dense(2, dtype="float64")
    layer.build((2,))
    assert check(layer, normal(1, 2), wrt=layer.weights, order=3)


def test_a_sum_that_stalls_in_bfloat16_is_left_to_the_precision_check():
    start = keras.initializers.GlorotUniform(seed=0)
    layer = keras.layers.Dense(4, "tanh", dtype="mixed_bfloat16", kernel_initializer=start)
    x = normal(2048, 3, dtype="float32")

    def total(x):
        return tf.reduce_sum(tf.cast(layer(x), "float32"))

    result = check(total, x)
    assert result or result.reason_code == "noise" and "check_precision" in result.reason
    with spoiled_layer(layer, 1.5):
        assert check(total, x).verdict == "fail"


def unrecordable_stack(seed, width=8):
    """Steep, soon saturated, and in bfloat16. Its input passes through a variable."""
    rng, store = np.random.default_rng(seed), tf.Variable(tf.zeros((2, width)), trainable=False)
    kernels = [
        tf.cast(rng.normal(size=(width, width)) * 2 / width**0.5, "bfloat16") for _ in "12345"
    ]

    def stack(x):
        store.assign(x)
        h = tf.cast(x + 0 * store, "bfloat16")
        for kernel in kernels:
            mean, variance = tf.nn.moments(h := h @ kernel, [-1], keepdims=True)
            h = tf.nn.leaky_relu((h - mean) * tf.math.rsqrt(variance + 1e-3))
        return tf.sigmoid(h[:, :1])

    return stack, (rng.normal(size=(2, width)) / 20).astype("float32")


@pytest.mark.long
def test_differences_in_bfloat16_take_no_steep_slope_for_zero():
    assert check(*unrecordable_stack(seed=1)).verdict == "inconclusive"
    stack, x = unrecordable_stack(seed=10)
    assert not check(lambda x: stack(tf.stop_gradient(x)), x)


def test_a_weight_that_is_assigned_before_it_is_read():
    with seeded(0):
        layer = keras.layers.SpectralNormalization(keras.layers.Dense(3))
        layer.build((2, 4))
    x = normal(2, 4, dtype="float32")
    assert check(layer, x)
    before = layer.get_weights()
    assert check(layer, x, **TRAINING)
    with spoiled_layer(layer):
        assert check(layer, x, **TRAINING).verdict == "fail"
    np.testing.assert_equal(layer.get_weights(), before)


class Subclassed(keras.Model):
    def __init__(self, factor):
        super().__init__(dtype="mixed_float16")
        self.stack = [keras.layers.Dense(32, "relu", dtype="mixed_float16") for _ in range(4)]
        self.factor = factor

    def call(self, x):
        for layer in self.stack:
            x = layer(steeper(x, self.factor) if layer is self.stack[2] else x)
        return x


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_mixed_precision_models_get_a_verdict(factor, verdict):
    with seeded(0):
        assert check(Subclassed(factor), normal(16, 32, dtype="float32")).verdict == verdict
    model, x = transformer(depth=1, dtype="mixed_float16")
    with spoiled_layer(model.layers[-5], factor):
        assert check(model, x, **TRAINING).verdict == verdict


@pytest.mark.parametrize(
    ("fn", "x"),
    [(tf.sort, np.random.default_rng(0).permutation(5000) / 7), (tf.cos, np.full(3, 1e-6))],
    ids=["sort", "cos"],
)
def test_what_float32_differences_cannot_see(fn, x):
    assert check(fn, np.float32(x))
    assert check(scaled(fn, 1.01), np.float32(x)).verdict == "fail"


def through_a_variable(x):
    store = tf.Variable(tf.zeros_like(x), trainable=False)
    return store.assign(x) * x


LEAKS = {
    "numpy": lambda x: x * np.sin(x.numpy()),
    "a_python_float": lambda x: x / float(tf.norm(x)),
    "a_faint_one": lambda x: x + 0.01 * x.numpy(),
    "numpy_function": lambda x: x + tf.numpy_function(np.sin, [x], x.dtype),
    "a_variable": through_a_variable,
    "a_branch": lambda x: x * (x.numpy() if float(tf.reduce_max(x)) > 0 else 1.0),
}


@pytest.mark.parametrize("size", [5, 2000])
@pytest.mark.parametrize("name", LEAKS)
def test_a_value_that_leaves_the_recording_is_no_blind_spot(name, size):
    assert check(LEAKS[name], normal(size, dtype="float32")).verdict == "fail"


def test_python_control_flow_on_a_right_function_passes():
    def halved_until_small(x):
        while float(tf.norm(x)) > 1:
            x = tf.sin(x) / 2
        return x

    assert check(halved_until_small, normal(900, dtype="float32"))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_short_bias_is_resolved_in_16_bits(policy):
    with seeded(23) as rng:
        stack = [keras.layers.Dense(n, "sigmoid", dtype=policy) for n in (64, 64, 2)]
        model = keras.Sequential([keras.Input((5,)), *stack])
    x = rng.normal(size=(16, 5)).astype("float32")
    assert check(model, x)
    with dropped_weight(stack[-1].bias):
        assert check(model, x).verdict == "fail"


@pytest.mark.parametrize("seed", [0, 7])
def test_a_bias_before_a_norm_is_zero_also_under_a_confident_softmax(seed):
    dense, norm = keras.layers.Dense, keras.layers.BatchNormalization
    with seeded(seed) as rng:
        body = [dense(64, "tanh"), norm(), dense(64), norm(), dense(64, "tanh"), dense(40)]
        head = [keras.layers.Rescaling(6.0), keras.layers.Softmax()]
        model = keras.Sequential([keras.Input((32,)), *body, *head])
    x = rng.normal(size=(16, 32)).astype("float32")
    assert check(model, x, **TRAINING)
    with dropped_weight(body[3].beta):
        assert check(model, x, **TRAINING).verdict == "fail"


def test_a_mean_that_cancels_is_no_vanished_activation():
    layers = [keras.layers.Dense(8), keras.layers.LayerNormalization()]
    model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.LayerNormalization()])
    assert check(model, normal(4, 8, dtype="float32"))
