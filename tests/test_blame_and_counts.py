"""A culprit and a count must be true."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from planted import normal
from twins import scaled

# blame


@tf.custom_gradient
def bad_square(x):
    return x * x, lambda dy: dy * x


@tf.custom_gradient
def roughly_times_pi(x):
    return np.pi * x, lambda dy: 3.14 * dy


@tf.custom_gradient
def straight_through(x):
    return tf.round(x), lambda dy: dy


def names(result):
    return [culprit.name for culprit in result.culprits]


@pytest.mark.parametrize("slack", [{"rtol": 0.01}, {"atol": 0.05}], ids=["rtol", "atol"])
def test_blame_applies_tolerances_to_the_parts(slack):
    """A part that is right within the given tolerance is no culprit."""
    assert gradcheck.blame(roughly_times_pi, normal(4), **slack).verdict == "pass"
    result = gradcheck.blame(lambda x: bad_square(roughly_times_pi(x)), normal(4), **slack)
    assert names(result) == ["bad_square"]


def test_blame_respects_the_reference():
    """A surrogate gradient that the reference shares is no culprit."""
    x = np.array([1.3, -2.2, 0.8])
    result = gradcheck.blame(
        lambda x: bad_square(straight_through(x)), x, reference=lambda x: straight_through(x) ** 2
    )
    assert result.verdict == "fail" and result.culprits
    assert "straight_through" not in names(result)


class Doubled(keras.layers.Layer):
    def call(self, x):
        return tf.sin(scaled(x, 2))


def test_blame_tells_two_layers_from_one_line_apart():
    """Two wrong layers are two culprits, though they share a name and a source line."""
    first, second = (Doubled(name="gate", dtype="float64") for _ in range(2))
    assert len(gradcheck.blame(lambda x: second(first(x)), normal(3)).culprits) == 2


def depthwise(x, kernel):
    return tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME")


@pytest.mark.parametrize(
    "op, shapes",
    [(tf.nn.bias_add, [(3, 4), (4,)]), (depthwise, [(1, 3, 3, 2), (2, 2, 2, 1)])],
    ids=["bias_add", "depthwise"],
)
def test_blame_spares_right_ops_with_default_attributes(op, shapes):
    """A right op that was called without a data_format is no culprit."""
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert names(gradcheck.blame(lambda x, w: bad_square(op(x, w)), args)) == ["bad_square"]


def test_blame_does_not_vouch_for_parts_that_it_could_not_see():
    """A fault inside a concrete function is not reported as one that no part has alone."""
    spec = tf.TensorSpec([3], tf.float64)
    sealed = tf.function(lambda x: tf.sin(bad_square(x)), autograph=False).get_concrete_function(
        spec
    )
    result = gradcheck.blame(lambda x: sealed(x) + 1, normal(3))
    assert result.verdict == "fail" and result.culprits
    assert "no part" not in str(result)


# The count of wrong entries


def test_a_count_of_wrong_entries_is_true_or_absent():
    """Where every positive entry is wrong, `wrong` is their number within 10%, or None."""
    x = normal(32, 64, dtype="float32")
    for seed in range(3):
        result = gradcheck.check(lambda x: tf.reduce_sum(tf.nn.relu(scaled(x, 1.05))), x, seed=seed)
        assert result.verdict == "fail"
        assert result.findings[0].wrong in (None, pytest.approx((x > 0).sum(), rel=0.1))


def test_entries_too_noisy_to_judge_are_not_counted_as_right():
    """The phases of the eigenvectors are noisy, and every entry's gradient is doubled."""
    x = np.random.default_rng(0).normal(size=(3, 33, 33))[2]
    result = gradcheck.check(lambda x: tf.linalg.eig(scaled(x, 2.0))[1], x)
    assert not result
    for finding in result.findings:
        assert finding.wrong in (None, x.size)
        assert "within" not in finding.pattern


def test_a_small_input_gets_an_exact_count():
    """Where every entry was compared, `wrong` is the exact number."""
    factors = np.array([1.0, 2.0, 1.0, 2.0, 2.0])
    assert gradcheck.check(lambda x: tf.exp(scaled(x, factors)), normal(5)).findings[0].wrong == 3
