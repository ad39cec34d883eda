"""Helpers for tests that run twice: on a right function, and on its wrong twin."""

import pytest
import tensorflow as tf

import gradcheck

EAGER_AND_FUNCTION = ("eager", "function")


def right_and_wrong(factor):
    """Runs a test with `factor` 1, which must pass, and with the given one, which must fail."""
    return pytest.mark.parametrize(
        "factor, verdict", [(1, "pass"), (factor, "fail")], ids=["right", "wrong"]
    )


def with_backward(x, rule):
    """The identity, with `rule` as its backward pass."""

    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), lambda dy: rule(dy)

    return identity(x)


def scaled(x, factor):
    """The identity, with its gradient multiplied by `factor`."""
    return with_backward(x, lambda dy: dy * factor)


def scaled_if_traced(x, factor):
    return x if tf.executing_eagerly() else scaled(x, factor)


def scaled_in_16_bits(x, factor):
    return scaled(x, factor) if x.dtype.size == 2 else x


def outcome(check, *args, **options):
    """The verdict, or "refused" for a UsageError."""
    try:
        return check(*args, **options).verdict
    except gradcheck.UsageError:
        return "refused"


GAPS = pytest.mark.parametrize("gap, verdict", [(0, "pass"), (1, "fail")], ids=["right", "wrong"])
