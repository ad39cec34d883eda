"""`check_backends`."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import UsageError, check_backends
from inputs import normal
from pairs import EAGER_AND_FUNCTION, GAPS, STRUCTURES, right_and_wrong, scaled_if_traced
from planted import layer_norm, scaled

X = normal(6, 8, dtype="float32")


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


@GAPS
def test_backends_compares_int64_exactly(gap, verdict):
    """An integer output that is off by one in a traced function fails, however large it is."""

    def fn(x):
        return tf.sin(x), tf.constant(2**53 + (0 if tf.executing_eagerly() else gap), tf.int64)

    assert gradcheck.check_backends(fn, normal(3), backends=EAGER_AND_FUNCTION).verdict == verdict


@right_and_wrong(3)
def test_a_jump_does_not_excuse_a_whole_tensor_between_backends(factor, verdict):
    """Entries that are far from any jump are compared, though their neighbours sit on one."""
    x = np.array([1.0, 2.0, 0.3, 0.6, 2.4, -0.7])
    factors = np.where(x == np.round(x), 1.0, factor)

    def fn(x):
        return tf.sin(scaled_if_traced(x, factors)) + 10 * tf.floor(x) * x

    assert gradcheck.check_backends(fn, x, backends=EAGER_AND_FUNCTION).verdict == verdict


@pytest.mark.parametrize("factor, forbidden", [(1, "fail"), (-1, "pass")], ids=["right", "wrong"])
def test_an_ill_conditioned_gradient_is_not_zero_between_backends(factor, forbidden):
    """A traced gradient with the wrong sign does not pass because the input has a large offset."""

    def fn(x):
        return tf.reduce_sum((scaled_if_traced(x, factor) - 1e6) ** 2)

    x = normal(6, dtype="float32") + np.float32(1e6)
    assert gradcheck.check_backends(fn, x, backends=EAGER_AND_FUNCTION).verdict != forbidden


MASK = np.float32([0, 0, 0, -1e9])


@GAPS
def test_a_mask_does_not_hide_a_difference_between_backends(gap, verdict):
    """Unmasked scores that are off by 1 in a traced function fail, beside entries of -1e9."""

    def fn(x):
        return x + MASK + (0.0 if tf.executing_eagerly() else float(gap))

    result = gradcheck.check_backends(
        fn, normal(3, 4, dtype="float32"), backends=EAGER_AND_FUNCTION
    )
    assert result.verdict == verdict


@GAPS
@STRUCTURES
def test_backends_compares_structure(build, gap, verdict):
    """Indices or row splits that change in a traced function fail."""

    def fn(x):
        return build(tf.sin(x), 0 if tf.executing_eagerly() else gap)

    assert gradcheck.check_backends(fn, normal(3), backends=EAGER_AND_FUNCTION).verdict == verdict


@right_and_wrong(2)
def test_backends_runs_a_function_that_uses_len(factor, verdict):
    """tf.function can run len(x), so the traced backend is compared."""

    def fn(x):
        return tf.sin(scaled_if_traced(x, factor)) / len(x)

    assert (
        gradcheck.check_backends(fn, normal(3, 2), backends=EAGER_AND_FUNCTION).verdict == verdict
    )
