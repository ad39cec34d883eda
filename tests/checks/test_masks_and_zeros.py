"""A mask, an offset or a faint gradient must not hide a fault, nor be taken for one."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import check
from inputs import normal
from pairs import right_and_wrong, through_rule
from planted import (
    dropped,
    steeper,
    with_backward,
)
from random_programs import through_numpy


@pytest.mark.parametrize("factor, forbidden", [(1, "fail"), (0, "pass")], ids=["right", "wrong"])
def test_a_slope_under_a_huge_offset_is_not_zero(factor, forbidden):
    """Where rounding hides a slope of 1, a dropped gradient does not pass as "zero within
    noise"."""
    result = gradcheck.check(lambda x: tf.sin(steeper(x, factor)) + 1e9, normal(6, dtype="float32"))
    assert result.verdict != forbidden


@pytest.mark.parametrize("check", ["check", "check_precision", "check_backends"])
def test_a_gradient_that_is_truly_zero_passes(check):
    """An input that the function does not use has a zero gradient, and that is right."""
    args = normal(4, dtype="float32"), normal(4, seed=1, dtype="float32")
    assert getattr(gradcheck, check)(lambda x, unused: tf.tanh(x), args).verdict == "pass"


MASK = np.float32([0, 0, 0, -1e9])


@right_and_wrong(2)
def test_masked_logits_do_not_hide_a_wrong_gradient(factor, verdict):
    """In float64, a logit of -1e9 does not excuse the gradients of the others in its row."""
    factors = np.array([factor, 1.0, 1.0, 1.0])
    result = gradcheck.check(
        lambda logits: tf.reduce_sum(steeper(logits, factors), -1), normal(2, 4) + MASK
    )
    assert result.verdict == verdict


LIMITS = [(np.inf, "pass"), (1.0, "fail"), (1000.0, "fail")]


@pytest.mark.parametrize("limit, verdict", LIMITS, ids=["right", "clipped_at_1", "clipped_at_1000"])
def test_a_clipped_upstream_gradient_shows_on_a_large_input(limit, verdict):
    """A backward pass that clips dy fails, also where a mean over many entries makes dy small."""

    def fn(x):
        return tf.reduce_mean(
            through_rule(tf.tanh(x), lambda dy: tf.clip_by_value(dy, -limit, limit))
        )

    assert gradcheck.check(fn, normal(64, 64)).verdict == verdict


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "tf_function"])
@pytest.mark.parametrize("op, verdict", [("FloorMod", "pass"), ("TruncateMod", "fail")])
def test_an_op_without_a_gradient_fails_beside_a_variable(op, verdict, traced):
    """An op with a slope and no registered gradient is a "fail", inside a tf.function as
    outside."""
    gain = tf.Variable(np.array([1.5, 0.5, 2.0]))

    def fn(x):
        return getattr(tf.raw_ops, op)(x=x * gain, y=tf.constant(7.0, tf.float64))

    assert (
        gradcheck.check(tf.function(fn) if traced else fn, np.array([0.3, 1.1, 2.4])).verdict
        == verdict
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "fail"), (2, "fail")])
@pytest.mark.parametrize("where", ["beside", "through"])
def test_a_faint_input_is_not_taken_for_zero_where_float32_cannot_see_it(where, factor, verdict):
    sine = through_numpy(np.sin, tf.cos)

    def fn(x, w):
        faint = 1e-6 * tf.sin(steeper(w, factor))
        return tf.reduce_sum(tf.tanh(sine(x) + faint if where == "beside" else sine(x + faint)), 1)

    result = gradcheck.check(fn, [normal(3, 3000, dtype="float32", seed=k) for k in range(2)])
    assert result.verdict == verdict and not result.zero


def test_a_fault_among_huge_constants_alone_is_found():
    x = normal(40, 30)
    x[:, :4] = -1e9 * (1 + x[:, :4] ** 2)
    assert check(tf.square, x)
    faulty = with_backward(tf.square, lambda pull, dy, x: pull(dy) * np.where(x < -1e6, 1.01, 1))
    assert check(faulty, x).findings[0].input_index[1] < 4


def test_huge_constants_do_not_drown_their_neighbours_in_a_sum():
    x = normal(40, 30)
    x[:, :4] = -1e9

    def total(x):
        return tf.reduce_sum(x * x * 1e-9 + x, 1)

    assert check(total, x)
    assert check(dropped(total, x.shape, (3, 9)), x).findings[0].input_index == (3, 9)


@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.1, "fail")])
def test_a_float16_backward_pass_that_divides_by_zero_and_discards_that(factor, verdict):
    counts = np.float16([1, 0, 2])
    mean = with_backward(
        lambda x: tf.math.divide_no_nan(x, counts),
        lambda _, dy, x: tf.where(counts > 0, factor * dy / counts, tf.zeros_like(dy)),
    )
    result = check(mean, normal(3, dtype="float16"))
    assert result.verdict == verdict and result.rounding < 1e-3
