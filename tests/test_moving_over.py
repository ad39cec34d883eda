"""`compute_gradient` and `TestCase`."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import gradcheck
from planted import normal, scaled


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (tf.matmul, [normal(2, 3), normal(3, 4)]),
        (tf.tanh, [normal(3, dtype="float32")]),
        (lambda z, x: z * z * tf.cast(x, z.dtype), [normal(2, dtype="complex128"), normal(2)]),
        (tf.abs, [normal(2, dtype="complex64")]),
        (lambda x: tf.gather(x, [1, 1]), [normal(3, 2)]),
        (lambda x, unused: x, [normal(), normal(2)]),
        (tf.matmul, [normal(0, 3), normal(3, 2)]),
        (tf.square, [2.0]),
    ],
)
def test_it_drops_in(f, x):
    ours, theirs = gradcheck.compute_gradient(f, x), tf.test.compute_gradient(f, x)
    for analytic, numeric, expected in zip(*ours, theirs[0], strict=True):
        assert (
            analytic.shape == numeric.shape == expected.shape and analytic.dtype == expected.dtype
        )
        np.testing.assert_array_equal(analytic, expected)
        np.testing.assert_allclose(numeric, expected, atol=1e-4 if expected.dtype == "f" else 1e-9)


def test_better_numerics_and_a_given_step():
    assert gradcheck.compute_gradient(lambda x: 3 * x, [np.float32([1e5])])[1][0] == pytest.approx(
        3
    )
    assert gradcheck.compute_gradient(lambda x: x**3, [np.zeros(1)], delta=0.5)[1][0] == 0.25


def test_a_huge_jacobian_is_refused():
    with pytest.raises(gradcheck.UsageError, match="gradcheck.check"):
        gradcheck.compute_gradient(tf.sin, [normal(1000, 1000)])


class AssertionsTest(gradcheck.TestCase):
    @parameterized.parameters(
        "assertGradients",
        "assertPrecision",
        "assertDeterministic",
        "assertBackendsAgree",
        "assertReplicasAgree",
        "assertContexts",
    )
    def test_accepts_and_rejects(self, name):
        getattr(self, name)(tf.sin, normal(4))
        rng = np.random.default_rng(0)
        with self.assertRaises((gradcheck.GradientError, gradcheck.InconclusiveError)):
            getattr(self, name)(lambda x: x * float(rng.normal()), normal(4))

    def test_failures_are_gradient_errors(self):
        with self.assertRaises(gradcheck.GradientError):
            self.assertGradients(scaled(tf.sin, 2), normal(4))
        with self.assertRaises(gradcheck.GradientError):
            self.assertReversible(tf.exp, tf.sqrt, normal(4))
        with self.assertRaises(gradcheck.GradientError):
            self.assertValues(normal(4), -normal(4))
