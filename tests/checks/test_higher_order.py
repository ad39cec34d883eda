import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from gradcheck import check
from inputs import normal
from planted import sine_to_third_order

X = normal(2, 3)


BOTH = ["reverse", "forward"]


@pytest.mark.parametrize("backend", ["eager", "function", "graph", "xla"])
def test_second_order_on_each_backend(backend):
    assert check(tf.nn.softmax, X, order=2, backend=backend)


def test_each_mode_over_each_mode():
    assert check(tf.sin, X, order=2, modes=BOTH)


@pytest.mark.parametrize("size", [6, 2000])
def test_forward_mode(size):
    assert check(tf.tanh, normal(size), modes=["forward"])
    result = check(
        lambda x: tf.tanh(x) + tf.stop_gradient(x) / 100, normal(size), modes=["forward"]
    )
    assert result.verdict == "fail" and result.findings[0].mode == "forward"


@pytest.mark.parametrize("stopped", ["x", "upstream(output)"])
def test_a_dropped_second_order_term(stopped):
    @tf.custom_gradient
    def square(x):
        def backward(dy):
            return 2 * (tf.stop_gradient(x) * dy if stopped == "x" else x * tf.stop_gradient(dy))

        return x * x, backward

    assert check(square, X)
    assert [finding.input for finding in check(square, X, order=2).findings] == [stopped]


def test_a_dropped_mixed_partial():
    @tf.custom_gradient
    def product(a, b):
        return a * b, lambda dy: (dy * tf.stop_gradient(b), dy * a)

    (finding,) = check(product, (X, X + 1), order=2).findings
    assert (finding.input, finding.output) == ("b", "gradient(a)")


def test_faults_of_bilinear_resize():
    def resize(x):
        return tf.image.resize(x, (4, 4))

    x = np.ones((1, 2, 2, 1))
    assert check(resize, x) and check(resize, x, backend="xla").verdict == "fail"
    energy = lambda x: tf.reduce_sum(resize(x) ** 2) + tf.reduce_sum(x**2)  # noqa: E731
    assert check(energy, x.astype(np.float32), order=2).verdict == "fail"


@pytest.mark.parametrize("options", [{"order": 2}, {"modes": ["forward"]}, {"backend": "xla"}])
def test_what_tensorflow_cannot_run_is_inconclusive(options):
    result = check(
        lambda x: tf.image.resize(x, (3, 3), "bicubic"),
        normal(1, 2, 2, 1, dtype="float32"),
        **options,
    )
    assert result.reason_code == "unsupported" and "Bicubic" in result.reason


@pytest.mark.parametrize(("fn", "x"), [(tf.sqrt, [0.25, 0.0]), (tf.asin, [-1.0, 0.0])])
def test_an_infinite_slope_in_one_entry_is_not_held_against_the_others(fn, x):
    assert check(fn, np.array(x), order=2).reason_code == "kink"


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
