"""`compute_gradient`, `max_error`, `TestCase` and the v1 functions, beside TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

import gradcheck
from inputs import normal
from pairs import through_rule
from planted import scaled


def test_max_error_is_the_largest_difference():
    """It looks at every pair of Jacobians, and passes over empty ones."""
    theoretical = [np.array([[1.0, 2.0]]), np.zeros((0, 3)), np.array([[0.5], [-4.0]])]
    numerical = [np.array([[1.0, 2.25]]), np.zeros((0, 3)), np.array([[0.5], [-1.0]])]
    assert gradcheck.max_error(theoretical, numerical) == 3.0
    assert gradcheck.max_error([np.zeros((0, 3))], [np.zeros((0, 3))]) == 0


def test_max_error_does_not_hide_nan():
    """No tolerance accepts a NaN gradient."""
    assert (
        not gradcheck.max_error([np.ones((1, 1)), np.full((1, 1), np.nan)], [np.ones((1, 1))] * 2)
        < 1e9
    )


@pytest.mark.parametrize("compute", [tf.test.compute_gradient, gradcheck.compute_gradient])
def test_max_error_takes_what_compute_gradient_returns(compute):
    """It is small for a right gradient, and the size of the mistake for a wrong one."""
    x = np.array([0.5, -2.0])
    assert gradcheck.max_error(*compute(tf.square, [x])) < 1e-8
    assert gradcheck.max_error(*compute(lambda x: x * tf.stop_gradient(x), [x])) == pytest.approx(2)


@pytest.fixture
def session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as default:
        yield default


def v1_matmul():
    x = tf.compat.v1.placeholder(tf.float64, (2, 3))
    return (x, (2, 3), x @ normal(3, 4), (2, 4)), {"x_init_value": normal(2, 3, seed=1)}


def v1_two_inputs():
    a, b = tf.constant(normal(2, 3)), tf.constant(normal(3))
    values = [normal(2, 3, seed=1), normal(3, seed=2)]
    return ([a, b], [(2, 3), (3,)], tf.sin(a * b), (2, 3)), {"x_init_value": values}


def v1_repeated_rows():
    x = tf.constant(normal(4, 2))
    return (x, (4, 2), tf.gather(x, [3, 0, 3]), (3, 2)), {"x_init_value": normal(4, 2, seed=1)}


def v1_complex():
    x = tf.compat.v1.placeholder(tf.complex128, (2,))
    return (x, (2,), x * x, (2,)), {"x_init_value": np.array([1 + 2j, -0.5 + 0.25j])}


def v1_extra_feed():
    x, gain = tf.compat.v1.placeholder(tf.float64, (3,)), tf.compat.v1.placeholder(tf.float64, ())
    options = {"x_init_value": normal(3), "extra_feed_dict": {gain: 2.5}, "delta": 1e-4}
    return (x, (3,), gain * tf.tanh(x), (3,)), options


def v1_wrong():
    x = tf.compat.v1.placeholder(tf.float64, (3,))
    return (x, (3,), x * tf.stop_gradient(x), (3,)), {"x_init_value": np.array([1.0, -3.0, 2.0])}


V1_GRAPHS = [v1_matmul, v1_two_inputs, v1_repeated_rows, v1_complex, v1_extra_feed, v1_wrong]


@pytest.mark.parametrize("graph", V1_GRAPHS)
def test_v1_compute_gradient_matches_tensorflow(session, graph):
    """The Jacobians have TensorFlow's nesting, layout, types and values."""
    args, options = graph()
    expected = tf.compat.v1.test.compute_gradient(*args, **options)
    actual = gradcheck.v1.compute_gradient(*args, **options)
    tf.nest.assert_same_structure(actual, expected)
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("graph", V1_GRAPHS)
def test_v1_compute_gradient_error_matches_tensorflow(session, graph):
    """The error is near 0 for a right gradient, and 3 for the wrong one."""
    args, options = graph()
    expected = tf.compat.v1.test.compute_gradient_error(*args, **options)
    assert expected == pytest.approx(3 if graph is v1_wrong else 0, abs=1e-5)
    assert gradcheck.v1.compute_gradient_error(*args, **options) == pytest.approx(
        expected, abs=1e-5
    )


def test_v1_draws_a_point_if_none_is_given(session):
    """A placeholder needs no `x_init_value`."""
    x = tf.compat.v1.placeholder(tf.float32, (2, 2))
    assert gradcheck.v1.compute_gradient_error(x, (2, 2), tf.exp(x), (2, 2)) < 1e-3


def test_v1_runs_init_targets_and_leaves_numpys_stream_alone(session):
    gain, x = tf.compat.v1.get_variable("gain", initializer=normal(3)), tf.constant(normal(3))
    before = np.random.get_state()[1].copy()
    assert (
        gradcheck.v1.compute_gradient_error(x, [3], gain * x, [3], init_targets=[gain.initializer])
        < 1e-9
    )
    assert (np.random.get_state()[1] == before).all()


def test_v1_names_what_is_wrong_with_a_call(session):
    x = tf.constant(normal(3))
    for args, options, message in [
        ((x, (4,), x * x, (3,)), {}, "x_shape"),
        ((x, (3,), x * x, (3,)), {"x_init_value": normal(2)}, "x_init_value"),
        ((x, (3,), tf.cast(x, tf.int32), (3,)), {}, "y is no float"),
        (([x, x], [(3,)], x * x, (3,)), {}, "as many items"),
    ]:
        with pytest.raises(gradcheck.UsageError, match=message):
            gradcheck.v1.compute_gradient(*args, **options)


def test_v1_needs_a_session():
    with pytest.raises(gradcheck.UsageError, match="no default session"):
        gradcheck.v1.compute_gradient(tf.ones(1), (1,), tf.ones(1), (1,))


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


def test_better_numerics_and_a_given_step_size():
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


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_compute_gradient_never_reinterprets_bits(dtype):
    """A gradient of another dtype gives its true numbers, or an error that names the dtype."""

    def fn(x):
        return through_rule(x, lambda dy: tf.cast(dy, dtype))

    try:
        (analytic,), _ = gradcheck.compute_gradient(fn, [np.array([0.5, 2.0])])
    except (ValueError, TypeError) as error:
        assert dtype != "float64" and dtype in str(error)
    else:
        np.testing.assert_allclose(analytic, np.eye(2))
