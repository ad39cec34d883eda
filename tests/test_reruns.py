"""Determinism, agreement between backends, and plain values."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import UsageError, check_backends, check_determinism, check_values
from gradcheck.autodiff.private import op_determinism_is_on
from planted import layer_norm, normal, scaled, with_backward

X = normal(6, 8, dtype="float32")
TRAINING = {"training": True}


def stateful_model():
    return keras.Sequential(
        [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]
    )


@pytest.mark.parametrize("backend", ["eager", "function", "xla"])
def test_a_stateful_model_is_deterministic(backend):
    assert check_determinism(stateful_model(), X, kwargs=TRAINING, backend=backend)


def test_global_dropout_is_not():
    result = check_determinism(lambda x: tf.nn.dropout(x, 0.5), X)
    assert {finding.kind for finding in result.findings} == {"output", "input"}


def test_one_bit_in_one_gradient_entry():
    calls = itertools.count()

    def flicker(pull, dy, x):
        bits = pull(dy).numpy().view(np.uint32)
        bits[2, 3] ^= next(calls) == 3
        return tf.constant(bits.view(np.float32))

    result = check_determinism(with_backward(tf.sin, flicker), X)
    (finding,) = result.findings
    assert (finding.input, finding.input_index, finding.wrong) == ("x", (2, 3), 1)
    assert "differ by up to" in str(result)


def test_state_and_integer_outputs_count():
    total = tf.Variable(0.0, trainable=False, name="total")

    def fn(x):
        total.assign_add(tf.random.uniform(()))
        return x, tf.random.uniform((), 0, 1 << 30, tf.int32)

    assert {finding.output for finding in check_determinism(fn, X).findings} == {
        "total",
        "output[1]",
    }
    assert total == 0


def test_a_fresh_process_has_op_determinism_on_and_this_one_does_not():
    assert check_determinism(stateful_model(), X, kwargs=TRAINING, fresh_process=True)
    refused = check_determinism(lambda x: x * tf.random.normal(()), X, fresh_process=True)
    assert refused.reason_code == "unsupported" and "seed" in refused.reason
    assert not op_determinism_is_on()


def softmax_mean(x):
    return tf.reduce_sum(tf.nn.softmax(x) * x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("fn", [layer_norm, tf.nn.gelu, softmax_mean])
def test_backends_agree_within_rounding(fn, dtype):
    result = check_backends(fn, normal(32, 64, dtype=dtype))
    # In float16, rounding alone can move a result by just over the 1e-2 that a pass needs.
    too_coarse = dtype == "float16" and result.reason_code == "noise" and result.resolution < 2e-2
    assert result or (too_coarse and fn is softmax_mean)


def test_a_backend_with_another_gradient_or_value():
    def traced_differently(wrong):
        return lambda x: tf.sin(x) if tf.executing_eagerly() else wrong(x)

    (finding, *_) = check_backends(traced_differently(scaled(tf.sin, 1.001)), X).findings
    assert (finding.input, finding.cause) == ("x", "scale")
    assert (
        check_backends(traced_differently(lambda x: tf.sin(x) + 1e-3), X).findings[0].kind
        == "output"
    )


def test_xla_bilinear_in_float64():
    result = check_backends(lambda x: tf.image.resize(x, (4, 4)), np.ones((1, 2, 2, 1)))
    assert [finding.mode for finding in result.findings] == ["xla"]


def test_backends_that_cannot_be_compared():
    assert (
        check_backends(lambda x: tf.numpy_function(np.sin, [x], x.dtype) + x, X).reason_code
        == "unsupported"
    )
    assert check_backends(lambda x: tf.nn.dropout(x, 0.5), X).reason_code == "random"
    with pytest.raises(UsageError, match="at least two"):
        check_backends(tf.sin, X, backends=["xla"])


def test_values():
    assert check_values(
        {"a": X, "k": np.arange(3)}, {"a": X.astype(float) + 1e-7, "k": np.arange(3)}
    )
    assert check_values(X, X + 1e-3).verdict == "fail" and check_values(X, X + 1e-3, atol=2e-3)
    assert check_values(X, X[0]).findings[0].cause == "shape"
    assert check_values(X * np.nan, X).findings[0].cause == "non_finite"
    with pytest.raises(UsageError, match="same non-empty structure"):
        check_values([X], [X, X])
