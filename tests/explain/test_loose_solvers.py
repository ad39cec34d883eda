"""A small and even error gets the hint that a solver may be loose."""

import re

import numpy as np
import tensorflow as tf

import gradcheck
from inputs import normal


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
