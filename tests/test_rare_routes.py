"""Routes through the numerics that ordinary functions do not take."""

import numpy as np
import pytest
import tensorflow as tf

from gradcheck import check
from planted import dropped, normal, scaled, with_backward

WAVES = np.linspace(0, 9, 3000)[:, None]


def spectrum(x):
    return tf.sin(WAVES * x)


def through_numpy(fn, slope):
    """Its result goes past the recorder, so the real function is differenced."""

    def hidden(x):
        return tf.constant(fn(x.numpy())) + (x - tf.constant(x.numpy())) * slope(x.numpy())

    return hidden


def test_few_entries_with_too_many_outputs_for_a_table_are_still_moved_alone():
    x = normal(4)
    result = check(spectrum, x)
    assert result and result.exhaustive and result.resolution < 1e-6
    assert check(dropped(spectrum, (4,), 2), x).findings[0].input_index == (2,)


def test_a_kink_among_too_many_outputs_for_a_table_costs_its_own_entry():
    result = check(lambda x: spectrum(tf.abs(x)), np.array([0.3, 0.0, -1.2]))
    assert result and result.left_out == 1


def test_forward_mode_against_a_reference_finds_one_entry_of_a_large_input():
    x, options = normal(600), {"modes": ["forward"], "reference": tf.sin}
    assert check(lambda x: 2 * tf.sin(x / 2) * tf.cos(x / 2), x, **options)
    keep = np.arange(600) != 417
    result = check(lambda x: tf.where(keep, tf.sin(x), tf.stop_gradient(tf.sin(x))), x, **options)
    assert result.findings[0].input_index == (417,)


def test_a_tangent_that_is_not_finite_fails_where_the_function_is_smooth():
    x = np.array([0.0, 1.0, 2.0])
    assert check(lambda x: x**2, x, modes=["forward"])
    result = check(lambda x: tf.sqrt(x**4), x, modes=["forward"])
    assert result.findings[0].cause == "non_finite"


def test_a_fault_among_huge_constants_alone_is_found():
    x = normal(40, 30)
    x[:, :4] = -1e9 * (1 + x[:, :4] ** 2)
    assert check(tf.square, x)
    faulty = with_backward(tf.square, lambda pull, dy, x: pull(dy) * np.where(x < -1e6, 1.01, 1))
    assert check(faulty, x).findings[0].input_index[1] < 4


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_sum_over_kinks_with_no_recording_is_judged_by_its_other_entries(factor, verdict):
    x = normal(700)
    x[::7] = 0
    magnitude = through_numpy(np.abs, lambda x: factor * np.sign(x))
    result = check(lambda x: tf.reduce_sum(magnitude(x)), x)
    assert result.verdict == verdict
    assert result.left_out == 100 or verdict == "fail"


RECTIFIERS = {
    "relu": (tf.nn.relu, tf.greater_equal),
    "maximum": (lambda x: tf.maximum(x, 0), tf.greater),
    "mask": (lambda x: x * tf.cast(x > 0, x.dtype), tf.greater_equal),
}


@pytest.mark.parametrize("body, passes", RECTIFIERS.values(), ids=RECTIFIERS)
def test_a_custom_rule_may_take_the_other_side_of_its_kink(body, passes):
    @tf.custom_gradient
    def rectifier(x):
        return body(x), lambda dy: dy * tf.cast(passes(x, 0), dy.dtype)

    x, mixing = normal(30, 30), normal(30, 30, seed=1)
    x[:, ::3] = 0
    result = check(lambda x: rectifier(x) @ mixing, x)
    assert result and result.left_out == 300
    assert check(lambda x: scaled(rectifier, 1.01)(x) @ mixing, x).verdict == "fail"
