"""Trained classifiers are confident: their outputs lie at 0 or 1, with slopes of every size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

from costs import cost, guards, within
from gradcheck import check
from inputs import normal
from planted import spoiled_layer


def classifier(head, gain, seed):
    layers = keras.layers
    with seeded(seed) as rng:
        body = [layers.Dense(48, "gelu", kernel_initializer="he_normal") for _ in range(5)]
        top = [layers.Dense(10), layers.Rescaling(gain), layers.Activation(head)]
        model = keras.Sequential([keras.Input((48,)), *body, *top])
        return model, rng.normal(size=(16, 48)).astype("float32")


@pytest.mark.parametrize("gain", [8, 40])
@pytest.mark.parametrize("head", ["softmax", "sigmoid", "tanh"])
@guards("one difference")
def test_a_confident_classifier_is_judged_by_one_central_difference(head, gain):
    model, x = classifier(head, gain, seed=0)
    result = check(model, x)
    assert result and result.resolution <= 1e-3 and within(cost(result), 13) and not result.left_out
    with spoiled_layer(model.layers[2]):
        assert check(model, x).verdict == "fail"


@pytest.mark.parametrize("tail", [lambda z: z < -12, lambda z: (z > 5) & (z < 7)])
def test_a_gradient_that_is_dropped_only_in_a_tail_fails(tail):
    @tf.custom_gradient
    def sigmoid(z):
        y = tf.sigmoid(z)
        return y, lambda dy: tf.where(tail(z), 0.0, dy * y * (1 - y))

    assert check(sigmoid, 20 * normal(100, 10, dtype="float32")).verdict == "fail"


@pytest.mark.parametrize("factor", [1.0, 1.01, 0.0])
def test_faint_outputs_on_an_offset_are_not_taken_for_saturated_ones(factor):
    gains = np.logspace(-8, 0, 2000, dtype=np.float32)

    @tf.custom_gradient
    def spoiled(y):
        return tf.identity(y), lambda dy: tf.where(gains < 1e-4, factor * dy, dy)

    result = check(lambda x: spoiled(gains * tf.sin(x) + 10), normal(2000, dtype="float32"))
    assert result.verdict == ("pass" if factor == 1 else "fail")


@tf.custom_gradient
def clipping(x):
    return tf.identity(x), lambda dy: tf.clip_by_value(dy, -1, 1)


HEADS = {
    "softmax": lambda z: tf.nn.softmax(30 * z),
    "bell": lambda z: tf.exp(-40 * z * z),
    "sigmoid": lambda z: tf.sigmoid(20 * z - 30),
}


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("head", HEADS)
def test_a_clip_shows_behind_outputs_of_every_size(head, dtype, rows):
    x = np.random.default_rng(1).normal(size=(rows, 10)).astype(dtype)
    assert check(HEADS[head], x)
    assert [f.cause for f in check(lambda z: HEADS[head](clipping(z)), x).findings] == ["upstream"]


def test_rounding_is_what_float32_loses_of_a_sum_over_saturated_outputs():
    rng = np.random.default_rng(0)
    mixing, x = rng.normal(size=(2000, 64)) / 1000, np.zeros((1, 2000), np.float32)

    def outputs(logits):
        return lambda x: tf.sigmoid(x @ mixing.astype(np.float32) + logits.astype(np.float32))

    assert check(outputs(rng.uniform(17.4, 19, 64)), x).verdict == "pass"
    assert 1e-8 < check(outputs(rng.uniform(1, 2, 64)), x).rounding < 1e-6


@tf.custom_gradient
def leaking_tanh(x):
    return tf.raw_ops.Tanh(x=x), lambda dy: dy * (tf.cosh(x) ** -2 + 1e-6)


@tf.custom_gradient
def accurate_tanh(x):
    """Far out, the built-in rule gives 0, and this one gives the true 1e-109."""
    return tf.raw_ops.Tanh(x=x), lambda dy: dy * tf.cosh(x) ** -2


@pytest.mark.parametrize("backend", ["eager", "function"])
def test_a_rule_may_know_a_slope_that_no_difference_shows(backend):
    """In a graph, the rule's result passes through one op together with its input."""
    x = np.array([125.73, -132.1])
    assert check(accurate_tanh, x, backend=backend) and check(tf.tanh, x, backend=backend)
    assert check(leaking_tanh, x, backend=backend).verdict == "fail"
