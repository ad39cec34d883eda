"""Gradients through integers, with tapes and with graph gradients."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck

from .support import BACKENDS, expect_pass, expect_values, gradients, run

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

X, K = np.float32([3.9, 4.1]), np.int32([3, 4])


def to_float(k):
    return tf.cast(k, tf.float32)


def truncated(x):
    return to_float(tf.cast(x, tf.int32))


def test_a_path_through_integers_has_no_gradient(backend):

    def truncated_square(x):
        return truncated(x) * truncated(x)

    assert gradients(backend, truncated_square, [X]) == [None]
    expect_pass(gradcheck.check(truncated_square, X, backend=backend))


def test_an_integer_cast_to_float_has_no_gradient(backend):
    assert gradients(backend, lambda k: to_float(k) * to_float(k), [K]) == [None]


def test_an_integer_product_has_no_gradient(backend):
    assert gradients(backend, lambda k: k * k, [K]) == [None]


def test_a_persistent_tape_gives_none_each_time(backend):

    def all_gradients(k):
        with gradcheck.AbstractGradientTape(use_tape=backend != "graph", persistent=True) as tape:
            tape.watch(k)
            targets = [k * k, tf.square(k), to_float(k) * to_float(k), tf.square(to_float(k))]
        return [tape.gradient(target, k) for target in targets]

    assert run(backend, all_gradients, np.int32(3)) == [None] * 4


def test_only_the_float_path_counts(backend):

    def times_truncated(x):
        return x * truncated(x)

    expect_values(
        "times_truncated", gradients(backend, times_truncated, [X])[0], K, backend=backend
    )
    expect_pass(gradcheck.check(times_truncated, X, backend=backend))


def test_an_integer_by_itself_is_one(backend):
    expect_values("identity", gradients(backend, lambda k: k, [K])[0], [1, 1], backend=backend)


def test_chained_targets_add_up(backend):

    def chained(x):
        return [y := tf.exp(x), tf.math.log(y)]

    expect_values(
        "chained", gradients(backend, chained, [np.float32(1)])[0], np.e + 1, backend=backend
    )
