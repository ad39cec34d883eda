"""Helpers for tests that run twice: on a right function, and on a wrong one."""

import pytest
import tensorflow as tf

import gradcheck
from planted import steeper

EAGER_AND_FUNCTION = ("eager", "function")


def right_and_wrong(factor):
    """Runs a test with `factor` 1, which must pass, and with the given one, which must fail."""
    return pytest.mark.parametrize(
        "factor, verdict", [(1, "pass"), (factor, "fail")], ids=["right", "wrong"]
    )


def through_rule(x, rule):
    """The identity, with `rule` as its backward pass."""

    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), lambda dy: rule(dy)

    return identity(x)


def scaled_if_traced(x, factor):
    return x if tf.executing_eagerly() else steeper(x, factor)


def scaled_in_16_bits(x, factor):
    return steeper(x, factor) if x.dtype.size == 2 else x


def outcome(check, *args, **options):
    """The verdict, or "refused" for a UsageError."""
    try:
        return check(*args, **options).verdict
    except gradcheck.UsageError:
        return "refused"


GAPS = pytest.mark.parametrize("gap, verdict", [(0, "pass"), (1, "fail")], ids=["right", "wrong"])


def sparse(values, shift):
    return tf.SparseTensor([[0, 0], [1, 1], [2, 1 + shift]], values, [3, 3])


def ragged(values, shift):
    return tf.RaggedTensor.from_row_splits(values, [0, 1 + shift, 3])


STRUCTURES = pytest.mark.parametrize("build", [sparse, ragged])
