"""Models whose ops do not run eagerly as they stand: loaded, concrete or channels-first."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gradcheck import blame, check
from gradcheck.autodiff.channels import channels_last_if_needed
from gradcheck.autodiff.graphs import can_interpret, interpret
from planted import normal, scaled, spoiled_layer, with_backward

layers = keras.layers
X = normal(16, 48, dtype="float32")


class Stack(tf.Module):
    """Too deep for differences in float32. A tf.function in it becomes a call in the graph."""

    def __init__(self, factor, depth=12):
        self.kernels = [
            tf.Variable(normal(48, 48, dtype="float32", seed=k) / 5) for k in range(depth)
        ]
        self.tap = scaled(tf.identity, factor)
        self.layer = tf.function(lambda x, kernel: tf.nn.relu(x @ kernel), autograph=False)

    @tf.function(input_signature=[tf.TensorSpec((None, 48))], autograph=False)
    def __call__(self, x):
        for k, kernel in enumerate(self.kernels):
            x = self.layer(self.tap(x) if k == 6 else x, kernel)
        return {"features": x}


def concrete(module, folder):
    return module.__call__.get_concrete_function()


def loaded(module, folder):
    tf.saved_model.save(module, folder)
    return tf.saved_model.load(folder)


@pytest.mark.parametrize("form", [concrete, loaded])
def test_a_deep_graph_is_resolved(form, tmp_path):
    module = Stack(1.0)
    result = check(form(module, str(tmp_path)), X)
    assert result and result.resolution <= 1e-3 and len(result.right) == 13


@pytest.mark.parametrize("form", [concrete, loaded])
def test_a_fault_in_a_deep_graph_fails_and_the_graph_is_blamed(form, tmp_path):
    module = Stack(1.01)
    model = form(module, str(tmp_path))
    result = blame(lambda x: tf.tanh(model(x)["features"]), X)
    assert result.verdict == "fail" and len(result.findings) == 7
    assert [(culprit.kind, culprit.cause) for culprit in result.culprits] == [("function", "scale")]


def test_a_graph_is_interpreted_to_the_same_values():
    table = tf.Variable(normal(5, 3))

    def fn(x):
        parts = tf.split(tf.gather(table, [4, 0, 4]) * tf.ensure_shape(x, (None, 3)), [1, 2], 1)
        return tf.einsum("ij,ik->jk", *parts), tf.cast(x[::-1, None], tf.float32)

    function, x = tf.function(fn, autograph=False), tf.constant(normal(3, 3))
    graph = function.get_concrete_function(x)
    found = interpret(graph.graph, [x, *graph.captured_inputs])
    for got, expected in zip(found, fn(x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_graph_with_a_loop_is_judged_as_a_closed_box(factor, verdict):
    def fn(x):
        return tf.scan(lambda total, row: tf.sin(total) + row, scaled(tf.identity, factor)(x))

    x = normal(4, 2)
    graph = tf.function(fn, autograph=False).get_concrete_function(tf.constant(x))
    assert not can_interpret(graph.graph)
    assert check(graph, x).verdict == verdict


def test_a_channels_first_model_is_resolved():
    first = {"data_format": "channels_first"}
    model = keras.Sequential(
        [
            keras.Input((3, 40)),
            layers.Conv1D(8, 3, padding="same", activation="relu", **first),
            layers.BatchNormalization(1),
            layers.ReLU(),
            layers.Flatten(),
            layers.Dense(4),
        ]
    )
    x, options = normal(4, 3, 40, dtype="float32"), {"kwargs": {"training": True}}
    result = check(model, x, **options)
    assert result and result.resolution <= 1e-3 and result.evaluations < 15
    with spoiled_layer(model.layers[1]):
        assert check(model, x, **options).verdict == "fail"


@pytest.mark.parametrize(
    "op",
    [
        lambda x, layout, pads: tf.nn.conv2d(x, normal(2, 3, 2, 4), (2, 1), pads, layout),
        lambda x, layout, pads: tf.nn.conv2d(x, normal(2, 3, 2, 4), 1, "SAME", layout, (1, 2)),
        lambda x, layout, pads: tf.nn.max_pool2d(x, (2, 3), (2, 1), "VALID", layout),
    ],
    ids=["padded", "dilated", "pooled"],
)
def test_each_axis_keeps_its_stride_window_and_padding(op):
    x, none, rows, columns = normal(1, 6, 7, 2), [0, 0], [1, 0], [0, 2]
    with channels_last_if_needed():
        found = op(tf.constant(np.moveaxis(x, -1, 1)), "NCHW", [none, none, rows, columns])
    expected = op(tf.constant(x), "NHWC", [none, rows, columns, none])
    np.testing.assert_allclose(np.moveaxis(found, 1, -1), expected, atol=1e-12)


def deep_network(tap=tf.identity):
    """The optimiser multiplies where it divides, which moves some activations across a kink."""
    blocks = [
        [
            layers.Dense(128),
            layers.Lambda(lambda x: x / 3),
            layers.BatchNormalization(),
            layers.ReLU(),
        ]
        for _ in range(20)
    ]
    blocks.insert(2, [layers.Lambda(tap, output_shape=(128,))])
    model = keras.Sequential([keras.Input((48,)), *sum(blocks, [])])
    return lambda x: model(x, training=True), normal(512, 48, dtype="float32")


def optimiser_is_on():
    return not tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer")


@pytest.mark.parametrize("backend", ["eager", "function"])
def test_a_deep_model_that_the_optimiser_rounds_otherwise_is_resolved(backend):
    fn, x = deep_network()
    result = check(tf.function(fn) if backend == "eager" else fn, x, backend=backend)
    assert result and result.resolution <= 1e-3 and result.evaluations <= 12
    assert any("optimiser off" in note for note in result.notes) and optimiser_is_on()


@pytest.mark.parametrize("factor", [lambda: 1.01, lambda: 1.0 + optimiser_is_on()])
def test_a_fault_in_such_a_model_fails_even_if_only_the_optimised_graph_has_it(factor):
    def spoil(pull, dy, x):
        return dy * tf.reshape(tf.numpy_function(lambda: np.float32(factor()), [], tf.float32), ())

    fn, x = deep_network(with_backward(tf.identity, spoil))
    assert check(fn, x, backend="function", wrt=[0]).verdict == "fail"


def test_what_xla_rounds_across_a_kink_costs_resolution_and_is_no_fault():
    result = check(*deep_network(), backend="xla")
    assert result.verdict != "fail" and result.resolution < 0.1 and result.evaluations <= 20
    assert any("rounds otherwise" in note for note in result.notes) or result.resolution < 1e-3


def test_that_doubt_hides_no_fault_under_xla():
    fn, x = deep_network(scaled(tf.identity, 1.1))
    assert check(fn, x, backend="xla", wrt=[0]).verdict == "fail"
    fn, x = deep_network(scaled(tf.identity, 1.002))
    result = check(fn, x, backend="xla", wrt=[0])
    assert result.verdict == "fail" or result.resolution >= 2e-3
