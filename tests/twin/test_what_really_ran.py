"""The twin never vouches for what really ran."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

from costs import cost, guards, within
from gradcheck import blame, check, check_contexts, check_precision, check_train_step
from inputs import normal
from pairs import right_and_wrong
from planted import spoiled_layer, with_backward

layers = keras.layers
X = normal(6, 7, dtype="float32")


@right_and_wrong(1.01)
def test_a_kernel_that_is_wrong_in_float32_alone(factor, verdict):
    def kernel(x, dy):
        return dy * np.cos(x) * x.dtype.type(factor if x.dtype == np.float32 else 1)

    sine = with_backward(tf.sin, lambda _, dy, x: tf.numpy_function(kernel, [x, dy], x.dtype))
    assert check(lambda x: tf.tanh(sine(x)), X).verdict == verdict


def test_a_fault_that_only_xla_brings_about():
    """The compiled kernel of this gradient lacks a conjugate."""
    z = normal(3, dtype="complex128")
    assert check(tf.sqrt, z) and check(tf.sqrt, z, backend="function")
    assert check(tf.sqrt, z, backend="xla").findings[0].cause == "conjugate"


def test_a_value_that_travels_as_bits():
    def fn(x):
        magnitude = tf.bitcast(tf.bitcast(x, tf.int32) & 0x7FFFFFFF, x.dtype)
        return tf.sin(tf.tanh(x + magnitude) @ normal(7, 3, dtype="float32"))

    assert "bits" in blame(fn, X).culprits[0].detail


@pytest.mark.parametrize("in_place, verdict", [(False, "pass"), (True, "fail")])
def test_an_upstream_gradient_that_is_written_over(in_place, verdict):
    def rule(pull, dy, x):
        rows = tf.range(tf.shape(dy)[0])
        return tf.raw_ops.InplaceUpdate(x=dy, i=rows, v=pull(dy)) if in_place else pull(dy)

    assert check(with_backward(tf.sin, rule), X).verdict == verdict
    assert check_contexts(with_backward(tf.sin, rule), X[:2, :2]).verdict == verdict


def test_float8_inside():
    def quantised(x):
        coarse = tf.cast(tf.cast(x, tf.dtypes.experimental.float8_e4m3fn), x.dtype)
        return tf.sin(x + tf.stop_gradient(coarse - x))

    assert check(quantised, X, intended=["stop_gradient"])


@pytest.mark.parametrize("seed, verdict", [(1, "pass"), (2, "fail")])
def test_a_mask_that_the_backward_pass_draws_again(seed, verdict):
    def dropout(x, seed=1):
        tf.random.set_seed(5)
        return tf.nn.dropout(x, 0.5, seed=seed)

    assert check(with_backward(dropout, lambda _, dy, x: dropout(dy, seed)), X).verdict == verdict


@guards("probing first")
def test_a_leak_through_numpy_fails_in_few_evaluations():
    result = check(lambda x: tf.sin(x / x.numpy().std()), normal(12, 20, dtype="float32"))
    assert result.verdict == "fail" and within(cost(result), 300) and result.rounding is None


@pytest.mark.parametrize("seed", [1, 2])
def test_a_faint_leak_into_every_entry_is_not_placed_in_a_block(seed):
    x = normal(12, 20, dtype="float32")
    assert "within" not in str(check(lambda x: tf.sin(x / x.numpy().std()), x, seed=seed))


def test_digits_that_bfloat16_loses_fail_the_check_of_precision():
    x = np.float32([300, 300])
    assert check_precision(tf.math.cumulative_logsumexp, x, dtype="bfloat16").verdict == "fail"
    assert check_precision(tf.math.cumulative_logsumexp, x / 300, dtype="bfloat16")


def convolutional(policy):
    own = {"dtype": policy}
    return [
        layers.Conv2D(8, 3, use_bias=False, **own),
        layers.BatchNormalization(**own),
        layers.ReLU(**own),
        layers.Conv2D(8, 3, groups=2, activation="gelu", **own),
        layers.SpatialDropout2D(0.2, **own),
        layers.Flatten(**own),
    ], (8, 7, 7, 3)


def recurrent(policy):
    own = {"dtype": policy}
    stack = [layers.Masking(**own), layers.Dense(6, **own), layers.LayerNormalization(**own)]
    return [*stack, layers.GRU(6, dropout=0.2, **own)], (8, 3, 4)


def classifier(body, policy):
    with seeded(1):
        stack, shape = body(policy)
        model = keras.Sequential([keras.Input(shape[1:]), *stack, layers.Dense(4, dtype=policy)])
    x = normal(*shape, dtype="float32")
    x[:4, -1] = 0  # padding
    return model, x


@pytest.mark.parametrize(
    "body, policy, backend, factor",
    [
        (convolutional, "mixed_bfloat16", "eager", 1.02),
        (convolutional, "mixed_float16", "function", 1.003),
        (convolutional, "bfloat16", "xla", 1.02),
        (recurrent, "mixed_bfloat16", "function", 1.02),
        (recurrent, "mixed_float16", "eager", 1.003),
    ],
)
@pytest.mark.one_in(3)
def test_a_whole_model_in_16_bits(body, policy, backend, factor):
    (model, x), options = (
        classifier(body, policy),
        {"kwargs": {"training": True}, "backend": backend},
    )
    result = check(model, x, **options)
    assert result and result.resolution <= 1e-2 and result.dtype == policy.removeprefix("mixed_")
    with spoiled_layer(model.layers[1], factor):
        assert [c.name for c in blame(model, x, **options).culprits] == [model.layers[1].name]


def test_a_classifier_that_fits_its_batch():
    (model, x), y = classifier(convolutional, "float32"), np.arange(8) % 4
    model.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True))
    for _ in range(300):
        model.train_on_batch(x, y)
    assert model.evaluate(x, y, verbose=0) < 1e-3
    assert check_train_step(model, x, y)
    with spoiled_layer(model.layers[2], 1.03):
        assert check_train_step(model, x, y).verdict == "fail"


@right_and_wrong(1.03)
def test_deep_dropout_under_xla(factor, verdict):
    with seeded(2):
        pairs = [
            (layers.Dense(24, "relu", kernel_initializer="he_normal"), layers.Dropout(0.15))
            for _ in range(7)
        ]
        model = keras.Sequential([keras.Input((7,)), *sum(pairs, ())])
    with spoiled_layer(model.layers[2], factor):
        assert check(model, X, kwargs={"training": True}, backend="xla").verdict == verdict


@guards("one sweep for flat entries")
def test_a_head_that_starts_at_zero_costs_few_runs():
    model = keras.Sequential(
        [layers.Dense(12, "gelu"), layers.Dense(2, kernel_initializer="zeros")]
    )
    result = check(model, X)
    assert result and len(result.zero) == 3 and result.evaluations < 20
    assert within(cost(result), 2000)  # each entry of so small a model is moved alone
