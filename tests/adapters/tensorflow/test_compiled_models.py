"""Models whose ops do not run eagerly as they stand: loaded, concrete or channels-first."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradcheck.suites.models import seeded

from costs import cost, guards, within
from gradcheck import blame, check
from gradcheck.calls.bind import bind
from gradcheck.calls.engine import Engine
from gradcheck.frameworks.engine import Keep
from inputs import normal
from planted import scaled, spoiled_layer, steeper_in_every_mode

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


def recorded_outputs(fn, x):
    """As the recorder gets them, by running each graph op by op."""
    with bind(fn, x) as call:
        engine = Engine(call)
        recording = engine.record(engine.point, list(map(np.ones_like, call.outputs)), Keep.VALUES)
    return [recording.tensors[k] for k in recording.program.outputs]


def test_a_graph_is_interpreted_to_the_same_values():
    table = tf.Variable(normal(5, 3))

    def fn(x):
        parts = tf.split(tf.gather(table, [4, 0, 4]) * tf.ensure_shape(x, (None, 3)), [1, 2], 1)
        return tf.einsum("ij,ik->jk", *parts), tf.cast(x[::-1, None], tf.float32)

    function, x = tf.function(fn, autograph=False), tf.constant(normal(3, 3))
    graph = function.get_concrete_function(x)
    for got, expected in zip(recorded_outputs(graph, x), fn(x), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.01, "fail")])
def test_a_graph_that_joins_a_list(factor, verdict):
    def fn(x):
        rows = tf.TensorArray(x.dtype, 4).unstack(scaled(tf.sin, factor)(x))
        return rows.concat()

    x = normal(4, 2)
    graph = tf.function(fn, autograph=False).get_concrete_function(tf.constant(x))
    assert check(graph, x).verdict == verdict


def test_loops_branches_and_lists_are_interpreted_before_and_after_a_gradient_was_built():
    def fn(x):
        def body(k, total, rows):
            total = tf.cond(total[0] > 0, lambda: tf.sin(total), lambda: total * 2) + x[k]
            return k + 1, total, rows.write(k, total)

        rows = tf.TensorArray(x.dtype, 0, dynamic_size=True)
        rows = tf.while_loop(lambda k, *_: k < 6, body, (0, x[0], rows))[2]
        return rows.stack(), tf.map_fn(tf.cos, x)[rows.size() - 1]

    x = tf.constant(normal(6, 2))
    function = tf.function(fn, autograph=False).get_concrete_function(x)
    for _ in range(2):
        with tf.GradientTape() as tape:
            tape.watch(x)
            expected = function(x)
        for got, right in zip(recorded_outputs(function, x), expected, strict=True):
            np.testing.assert_allclose(got, right, rtol=1e-14)


@pytest.mark.parametrize("factor, verdict", [(1.0, "pass"), (1.002, "fail")])
def test_a_loaded_recurrent_model_is_resolved(factor, verdict, tmp_path):
    with seeded(0) as rng:
        stack = [layers.Embedding(9, 8), layers.GRU(16, return_sequences=True)]
        stack += [layers.SimpleRNN(16, lambda x: tf.nn.relu(steeper_in_every_mode(x, factor)))]
        model = keras.Sequential([keras.Input((12,), dtype="int32"), *stack])
    tokens = rng.integers(9, size=(4, 12), dtype="int32")
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.run = tf.function(model, [tf.TensorSpec((None, 12), "int32")], autograph=False)
    restored = loaded(module, str(tmp_path))
    result = check(restored.run, tokens)
    assert result.verdict == verdict and (result.findings or result.resolution <= 1e-3)


@guards("one difference")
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
    assert result and result.resolution <= 1e-3 and within(cost(result), 14)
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
    first = tf.function(lambda x: op(x, "NCHW", [none, none, rows, columns]), jit_compile=True)
    (found,) = recorded_outputs(first, np.moveaxis(x, -1, 1))
    expected = op(tf.constant(x), "NHWC", [none, rows, columns, none])
    np.testing.assert_allclose(np.moveaxis(found, 1, -1), expected, atol=1e-12)
