"""A graph, XLA or a reference rounds otherwise, and so takes some activations across a kink."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from costs import cost, guards, within
from gradcheck import check, check_train_step
from inputs import normal
from planted import scaled, steeper_in_every_mode, with_backward
from step_faults import compiled, descend

X = normal(512, 128, dtype="float32")


KERNELS = [tf.Variable(normal(128, 128, dtype="float32", seed=k) * 0.45) for k in range(24)]


def network(x, third=lambda x: x / 3, bend=tf.nn.relu):
    """Both TensorFlow's optimiser and XLA turn the division into a product."""
    for kernel in KERNELS:
        x = third(x) @ kernel
        x = bend(x - tf.reduce_mean(x, 0))
    return x


def reference(x, **options):
    return network(x, lambda x: x * (1 / 3), **options)


def optimiser_is_on():
    return not tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer")


def behind(tap):
    return lambda x: network(tap(x))


@pytest.mark.parametrize(
    "fn, options",
    [
        (tf.function(network, autograph=False), {}),
        (network, {"backend": "function"}),
    ],
)
@guards("one difference")
def test_a_graph_is_resolved_without_the_optimiser(fn, options):
    result = check(fn, X, **options)
    assert within(cost(result), 22) and result and result.resolution <= 1e-3
    assert optimiser_is_on()


@pytest.mark.parametrize("factor", [lambda: 1.001, lambda: 1.0 + optimiser_is_on()])
def test_a_fault_in_a_graph_fails_even_if_only_the_optimised_one_has_it(factor):
    def spoil(pull, dy, x):
        return dy * tf.reshape(tf.numpy_function(lambda: np.float32(factor()), [], tf.float32), ())

    fn = behind(with_backward(tf.identity, spoil))
    assert check(fn, X[:16], backend="function", wrt=[0]).verdict == "fail"


@pytest.mark.parametrize("options", [{"backend": "xla"}, {"reference": reference}])
@guards("one difference")
def test_elsewhere_it_costs_resolution_and_is_no_fault(options):
    result = check(network, X, **options)
    assert within(cost(result), 30) and result
    assert any("rounds otherwise" in note for note in result.notes) or result.resolution < 1e-3


@pytest.mark.parametrize("options", [{"backend": "xla"}, {"reference": reference}])
def test_that_rounding_estimate_hides_no_fault(options):
    assert check(behind(scaled(tf.identity, 1.1)), X[:16], wrt=[0], **options).verdict == "fail"
    faint = check(behind(scaled(tf.identity, 1.002)), X[:128], wrt=[0], **options)
    assert faint.verdict == "fail" or faint.resolution >= 2e-3


@pytest.mark.parametrize("factor", [1.0, pytest.param(1.002, marks=pytest.mark.long)])
@guards("one difference")
def test_forward_mode_under_xla(factor):
    fn = behind(lambda x: steeper_in_every_mode(x, factor))
    result = check(fn, X, wrt=[0], modes=["forward"], backend="xla")
    assert within(cost(result), 26 if factor == 1 else 300)
    if result.verdict == "fail":
        assert factor > 1
    else:
        assert factor - 1 <= result.resolution < 0.1


def test_rounding_that_depth_magnifies_is_no_gap_from_a_reference():
    options = {"kwargs": {"bend": tf.sin}, "reference": reference, "wrt": [0]}
    result = check(network, X[:16], **options)
    assert result and result.resolution < 1e-3
    steeper = scaled(tf.identity, 1.001)
    assert (
        check(lambda x, bend: network(steeper(x), bend=bend), X[:16], **options).verdict == "fail"
    )


def test_a_fault_at_a_threshold_is_not_nudged_away():
    def wrong_at_six(pull, dy, x):
        return tf.where(x == 6, 1.1 * pull(dy), pull(dy))

    x = X[:32].copy()
    x[3, 5] = 6
    result = check(with_backward(lambda x: x / 3, wrong_at_six), x, reference=lambda x: x * (1 / 3))
    assert [finding.input_index for finding in result.findings] == [(3, 5)]


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_training_step_that_calls_a_graph(factor, verdict):
    graph = tf.function(network, autograph=False).get_concrete_function(tf.constant(X))

    def loss():
        return tf.reduce_mean(tf.sin(graph(model(X))))

    def step(*_):
        descend(model, lambda: factor * loss())

    model = compiled([keras.layers.Dense(128, use_bias=False)], X, step)
    result = check_train_step(model, X, loss=loss, wrt=model)
    assert result.verdict == verdict and optimiser_is_on()
    assert result.findings or result.resolution <= 1e-3
