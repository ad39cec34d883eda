import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import UsageError, check, check_precision
from inputs import normal
from pairs import GAPS, right_and_wrong, scaled_in_16_bits
from planted import layer_norm, scaled

X = normal(8, 16)


WEIGHTS, KERNEL = normal(16, 8, seed=1) / 4, normal(3, 3, 2, 2, seed=2) / 4


def image(x):
    return tf.reshape(x, (1, 8, 8, 2))


MATH = "sin cos tanh sigmoid exp expm1 square erf atan abs"


NN = "relu elu selu gelu silu softplus softsign leaky_relu softmax log_softmax l2_normalize"


ORDINARY = {
    **{name: getattr(tf.math, name) for name in MATH.split()},
    **{name: getattr(tf.nn, name) for name in NN.split()},
    "log": lambda x: tf.math.log(x * x + 1),
    "rsqrt": lambda x: tf.math.rsqrt(x * x + 1),
    "divide": lambda x: x / (x * x + 1),
    "sum": lambda x: tf.reduce_sum(x, 1),
    "mean": tf.reduce_mean,
    "max": lambda x: tf.reduce_max(x, 1),
    "variance": lambda x: tf.math.reduce_variance(x, 1),
    "logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
    "cumsum": lambda x: tf.cumsum(x, 1),
    "layer_norm": layer_norm,
    "matmul": lambda x: x @ tf.cast(WEIGHTS, x.dtype),
    "gram": lambda x: tf.matmul(x, x, transpose_b=True),
    "convolution": lambda x: tf.nn.conv2d(image(x), tf.cast(KERNEL, x.dtype), 1, "SAME"),
    "avg_pool": lambda x: tf.nn.avg_pool2d(image(x), 2, 2, "VALID"),
    "gather": lambda x: tf.gather(x, [0, 3, 3, 5]),
    "broadcast": lambda x: x * x[0],
}


each_type = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


@each_type
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_ops_pass_and_ten_percent_fails(name, dtype):
    fn = ORDINARY[name]
    result = check_precision(fn, X, dtype=dtype)
    assert result and result.details["ulps"] <= result.details["allowed_ulps"]
    planted = check_precision(
        lambda x: (fn if x.dtype == tf.float32 else scaled(fn, 1.1))(x), X, dtype=dtype
    )
    assert planted.verdict == "fail" and [finding.input for finding in planted.findings] == ["x"]


@each_type
def test_second_order(dtype):
    @tf.custom_gradient
    def square(x):
        return x * x, lambda dy: 2 * dy * (x if x.dtype == tf.float32 else tf.stop_gradient(x))

    assert check_precision(layer_norm, X, dtype=dtype, order=2)
    assert check_precision(square, X, dtype=dtype)
    assert check_precision(square, X, dtype=dtype, order=2).verdict == "fail"


def test_forward_mode_allows_for_cancellation():
    def off(x):
        return tf.sin(x) + (x - tf.stop_gradient(x)) * 0.1 * (x.dtype == tf.float16)

    assert check_precision(lambda x: tf.sin(3 * x) / x, np.abs(X) + 0.25, modes=["forward"])
    assert check_precision(off, X, modes=["forward"]).verdict == "fail"


def test_a_wrong_value_is_caught():
    result = check_precision(lambda x: x + (x.dtype == tf.float16), X)
    assert [(finding.kind, finding.output) for finding in result.findings] == [("output", "output")]


@pytest.mark.parametrize(("factor", "cause"), [(2.0**-14, "underflow"), (2.0**9, "overflow")])
def test_range_errors_come_with_loss_scales_that_work(factor, cause):
    result = check_precision(
        lambda x: x * factor * factor, np.full(4, 2.0**14 if factor < 1 else 2.0**-10)
    )
    assert result.findings[0].cause == cause
    low, high = result.details["loss_scales"]
    assert (
        low <= high
        and (low > 1 if cause == "underflow" else high < 1)
        and "loss scales" in str(result)
    )


def test_a_stalled_chain_of_additions():
    def total(x):
        return sum([x] * 600)

    findings = check_precision(total, np.ones(2), dtype="bfloat16").findings
    assert ("output", "stalled_sum") in [(finding.kind, finding.cause) for finding in findings]


@each_type
def test_mixed_signatures_and_layers(dtype):
    def batch_norm(x, scale, offset):
        return tf.compat.v1.nn.fused_batch_norm(x, scale, offset)[0]

    args = normal(2, 3, 3, 2), *normal(2, 2, dtype="float32")
    assert check_precision(batch_norm, args, dtype=dtype, narrow=["x"])
    policy = f"mixed_{dtype}"
    start = keras.Input((16,))
    hidden = keras.layers.LayerNormalization(dtype=policy)(
        keras.layers.Dense(8, "relu", dtype=policy)(start)
    )
    model = keras.Model(start, keras.layers.Dense(2)(hidden))
    result = check_precision(model, X, dtype=dtype)
    assert result and len(result.right) == 7 and model.layers[1].compute_dtype == dtype
    assert check(model, X.astype(np.float32), exhaustive=False)
    assert check_precision(keras.layers.Dense(4, dtype=dtype), X, dtype=dtype)


def test_a_closure_needs_a_reference():
    narrow, wide = (keras.layers.Dense(2, dtype=dtype) for dtype in ("mixed_float16", "float32"))
    narrow(X), wide(X)
    wide.set_weights(narrow.get_weights())
    assert "reference" in check_precision(lambda x: narrow(x), X).reason
    assert check_precision(lambda x: narrow(x), X, reference=wide)


def test_nothing_ran_narrow():
    assert "nothing ran in 16 bits" in check_precision(keras.layers.Dense(2), X).reason


def test_check_routes_16_bit_arguments_and_differences_the_twin():
    x = X.astype(np.float16)
    assert check(tf.tanh, x) and check(tf.tanh, tf.Variable(x))
    assert check_precision(scaled(tf.tanh, 2), x)  # wrong alike in both types
    assert check(scaled(tf.tanh, 2), x).verdict == "fail"


def test_bad_options():
    with pytest.raises(UsageError, match="dtype='float32'"):
        check_precision(tf.tanh, X, dtype="float32")
    with pytest.raises(UsageError, match="narrow names y"):
        check_precision(tf.tanh, X, narrow=["y"])


def test_a_guard_against_overflow_only_ends_the_range_of_loss_scales():
    result = check_precision(lambda x: tf.debugging.check_numerics(x, "x"), X)
    assert result and "loss scales from" in str(result)


def test_the_lowest_number_of_each_type_counts_as_the_same():
    def maxima(x):
        return tf.math.unsorted_segment_max(x, [0, 0, 0, 0, 2, 2, 2, 2], 3)

    def spoiled(x):
        return scaled(maxima, 1.1)(x) if x.dtype == tf.float16 else maxima(x)

    assert check_precision(maxima, X)
    assert check_precision(spoiled, X).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_random_numbers_that_depend_on_the_type_are_no_fault(dtype):
    layer = keras.layers.Dropout(0.25, seed=1, dtype=dtype)
    result = check_precision(layer, X, dtype=dtype, kwargs={"training": True})
    assert result.reason_code == "random"


def test_a_cancelled_16_bit_gradient_is_not_zero():
    """A float16 gradient with the wrong sign does not pass because cancellation drowns it."""

    def fn(x):
        return (3000 * x + tf.sin(scaled_in_16_bits(x, -1))) - 3000 * x

    x = normal(6, dtype="float32")
    assert gradcheck.check_precision(tf.sin, x).verdict == "pass"
    assert gradcheck.check_precision(fn, x).verdict != "pass"


def test_float16_log_of_one_plus_a_tiny_number_does_not_pass():
    """An output that is all zeros in float16, and nowhere zero in float32, does not pass."""
    x = np.float32([1e-4, 2e-4, 3e-4])
    assert gradcheck.check_precision(lambda x: tf.math.log(1 + x), x).verdict != "pass"


def test_float16_logs_that_keep_their_digits_pass():
    """log1p of tiny numbers passes, and so does log(1 + x) of ordinary ones."""
    assert (
        gradcheck.check_precision(tf.math.log1p, np.float32([1e-4, 2e-4, 3e-4])).verdict == "pass"
    )
    assert (
        gradcheck.check_precision(lambda x: tf.math.log(1 + x), np.float32([0.7, 2, 5])).verdict
        == "pass"
    )


MASK = np.float32([0, 0, 0, -1e9])


@GAPS
def test_a_mask_does_not_hide_a_16_bit_error(gap, verdict):
    """Unmasked scores that are off by 1 in bfloat16 fail, beside entries of -1e9."""

    def fn(x):
        return x + tf.cast(MASK, x.dtype) + (gap if x.dtype == tf.bfloat16 else 0)

    assert (
        gradcheck.check_precision(fn, normal(3, 4, dtype="float32"), dtype="bfloat16").verdict
        == verdict
    )


@right_and_wrong(3)
@pytest.mark.parametrize("listed", [True, False], ids=["in_a_list", "alone"])
def test_precision_compares_a_variable_in_wrt(listed, factor, verdict):
    """The 16-bit gradient of a variable that is an argument and is named in `wrt` is compared."""
    gain = tf.Variable(normal(4, dtype="float32"))

    def fn(x, gain):
        return tf.tanh(x * scaled_in_16_bits(tf.convert_to_tensor(gain), factor))

    args = normal(3, 4, seed=1, dtype="float32"), gain
    assert gradcheck.check_precision(fn, args, wrt=[gain] if listed else gain).verdict == verdict
