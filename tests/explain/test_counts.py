"""A count of wrong entries must be true."""

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from inputs import normal
from planted import steeper


def test_a_count_of_wrong_entries_is_true_or_absent():
    """Where every positive entry is wrong, `wrong` is their number within 10%, or None."""
    x = normal(32, 64, dtype="float32")
    for seed in range(3):
        result = gradcheck.check(
            lambda x: tf.reduce_sum(tf.nn.relu(steeper(x, 1.05))), x, seed=seed
        )
        assert result.verdict == "fail"
        assert result.findings[0].wrong in (None, pytest.approx((x > 0).sum(), rel=0.1))


def test_entries_too_noisy_to_judge_are_not_counted_as_right():
    """The phases of the eigenvectors are noisy, and every entry's gradient is doubled."""
    x = np.random.default_rng(0).normal(size=(3, 33, 33))[2]
    result = gradcheck.check(lambda x: tf.linalg.eig(steeper(x, 2.0))[1], x)
    assert not result
    for finding in result.findings:
        assert finding.wrong in (None, x.size)
        assert "within" not in finding.pattern


def test_a_small_input_gets_an_exact_count():
    """Where every entry was compared, `wrong` is the exact number."""
    factors = np.array([1.0, 2.0, 1.0, 2.0, 2.0])
    assert gradcheck.check(lambda x: tf.exp(steeper(x, factors)), normal(5)).findings[0].wrong == 3
