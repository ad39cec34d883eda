import contextlib

import numpy as np
import pytest
import tensorflow as tf
from gradcheck.fixtures.revnet import RevBlock

import gradcheck
from gradcheck import UsageError, check_reversible
from inputs import normal
from pairs import outcome, right_and_wrong

X = normal(4, 4, 4, 4, dtype="float32")


TRAINING = {"training": True}


def couple(a, b):
    return a + tf.sin(b), b


def uncouple(a, b):
    return a - tf.sin(b), b


def test_a_right_and_a_wrong_inverse():
    assert check_reversible(tf.exp, tf.math.log, X).details["reconstruction_error"] < 1e-6
    assert check_reversible(couple, uncouple, (X, X + 1))
    (finding,) = check_reversible(
        couple, lambda a, b: (a - 1.001 * tf.sin(b), b), (X, X + 1)
    ).findings
    assert (finding.input, finding.kind) == ("a", "reconstruction")


def test_an_inverse_lost_in_rounding_does_not_pass():
    assert not check_reversible(lambda x: x + 1e7, lambda y: y - 1e7, X)


def test_backward_for_inputs_alone():
    assert check_reversible(tf.exp, tf.math.log, X, backward=lambda y, dy: y * dy)
    assert (
        check_reversible(tf.exp, tf.math.log, X, backward=lambda y, dy: -y * dy).findings[0].cause
        == "sign"
    )


def test_one_wrong_weight_gradient():
    block = RevBlock()

    def backward(y, dy, training):
        _, dx, dw = block.backward(y, dy, training)
        return dx, [g * (1.01 if k == 2 else 1) for k, g in enumerate(dw)]

    (finding,) = check_reversible(
        block, block.inverse, X, backward=backward, kwargs=TRAINING
    ).findings
    assert (finding.input, finding.cause) == (block.trainable_variables[2].path, "scale")


def test_statistics_updated_twice(monkeypatch):
    block = RevBlock()
    assert check_reversible(block, block.inverse, X, backward=block.backward, kwargs=TRAINING)
    before = [variable.numpy() for variable in block.variables]
    monkeypatch.setattr(RevBlock, "statistics_kept", contextlib.nullcontext)
    result = check_reversible(block, block.inverse, X, backward=block.backward, kwargs=TRAINING)
    assert {finding.cause for finding in result.findings} == {"updated_twice"}
    np.testing.assert_equal([variable.numpy() for variable in block.variables], before)


def test_functions_that_do_not_fit():
    with pytest.raises(UsageError, match="inverse has the signature"):
        check_reversible(tf.exp, lambda: None, X)
    with pytest.raises(UsageError, match="backward returns 3 tensors"):
        check_reversible(tf.exp, tf.math.log, X, backward=lambda y, dy: [y] * 3)


@right_and_wrong(-7)
def test_reversible_compares_the_x_that_backward_returns(factor, verdict):
    """In (x, dx, dw), x is compared with the input: the block before this one receives it."""
    gain = tf.Variable(np.array([2.0, 0.5, -1.5]))

    def backward(y, dy):
        x = y / gain
        return factor * x, dy * gain, [tf.reduce_sum(dy * x, 0)]

    x = normal(4, 3)
    result = gradcheck.check_reversible(
        lambda x: x * gain, lambda y: y / gain, x, backward=backward
    )
    assert result.verdict == verdict


def shift_by(x, shift):
    return 2 * x + tf.sin(shift)


def shift_back(y, shift):
    return (y - tf.sin(shift)) / 2


def test_reversible_does_not_pass_without_the_gradient_of_an_input():
    """A backward pass that returns nothing for a float input, here a keyword one, does not pass."""
    options = {"backward": lambda y, dy, shift: 2 * dy, "kwargs": {"shift": normal(3, seed=1)}}
    assert outcome(gradcheck.check_reversible, shift_by, shift_back, normal(3), **options) != "pass"


def test_reversible_passes_with_the_gradient_of_every_input():
    """A backward pass that returns the right gradient for both inputs passes."""

    def backward(y, dy, shift):
        return 2 * dy, dy * tf.cos(shift)

    args = normal(3), normal(3, seed=1)
    assert (
        gradcheck.check_reversible(shift_by, shift_back, args, backward=backward).verdict == "pass"
    )
