"""Third order, and the hint for a loose solver."""

import re

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from planted import normal

# Third order


def sine_to_third_order(wrong):
    """A chain of rules, of which the third has lost its sign if wrong."""

    @tf.custom_gradient
    def second(x):
        return -tf.sin(x), lambda dy: (1 if wrong else -1) * tf.cos(x) * dy

    @tf.custom_gradient
    def first(x):
        return tf.cos(x), lambda dy: second(x) * dy

    @tf.custom_gradient
    def sine(x):
        return tf.sin(x), lambda dy: first(x) * dy

    return sine


def test_third_order_finds_what_second_order_cannot():
    """Only the third derivative is wrong."""
    assert gradcheck.check(sine_to_third_order(wrong=True), normal(4), order=2)
    assert gradcheck.check(sine_to_third_order(wrong=True), normal(4), order=3).verdict == "fail"


@pytest.mark.parametrize(
    "fn", [sine_to_third_order(wrong=False), tf.tanh, tf.nn.softmax, tf.square]
)
def test_right_third_derivatives_pass(fn):
    """So does one that is zero."""
    assert gradcheck.check(fn, normal(4), order=3)


def test_third_order_includes_the_first():
    """A wrong first derivative fails, although its own derivatives are consistent."""
    assert (
        gradcheck.check(lambda x: x * x + tf.stop_gradient(x), normal(3), order=3).verdict == "fail"
    )


# A solver's tolerance


def equilibrium(tolerance):
    """Solves z = tanh(z W + x) in full, and the adjoint equation to `tolerance`."""
    w = 0.9 * np.linalg.qr(normal(5, 5, seed=1))[0]

    @tf.custom_gradient
    def solve(x):
        z = np.zeros(5)
        for _ in range(400):
            z = np.tanh(z @ w + x.numpy())

        def backward(dy):
            u = dy = dy.numpy()
            for _ in range(400):
                u, last = dy + w @ ((1 - z * z) * u), u
                if np.abs(u - last).max() <= tolerance * np.abs(dy).max():
                    break
            return tf.constant((1 - z * z) * u)

        return tf.constant(z), backward

    return solve


def suggested_rtol(result):
    found = re.search(r"rtol\D{0,12}?(\d+(?:\.\d+)?(?:e-?\d+)?)", str(result))
    return found and float(found[1])


def test_a_loose_solver_gets_a_hint():
    """The failure suggests a small `rtol`, with which the check passes."""
    x = 0.3 * normal(5)
    result = gradcheck.check(equilibrium(1e-6), x)
    assert result.verdict == "fail", result
    assert suggested_rtol(result), result
    assert suggested_rtol(result) <= 1e-2
    assert gradcheck.check(equilibrium(1e-6), x, rtol=suggested_rtol(result))


def test_a_tight_solver_needs_no_hint():
    """It passes as it is."""
    result = gradcheck.check(equilibrium(1e-14), 0.3 * normal(5))
    assert result
    assert not suggested_rtol(result)


def test_a_large_error_gets_no_hint():
    """An adjoint that stops after one step is a fault, and no matter of tolerance."""
    result = gradcheck.check(equilibrium(10.0), 0.3 * normal(5))
    assert result.verdict == "fail", result
    assert not suggested_rtol(result)
