"""For every check and every kind of place: corrupt that one place, and the check must not pass.

A new check needs a row in CHECKS, or the last test fails.
"""

import dataclasses
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import gradcheck
from inputs import normal
from planted import steeper

GRADIENTS = [
    "input", "keyword", "in_a_list", "in_a_dict", "in_an_object", "sparse_input", "ragged_input",
    "masked_path", "kernel", "bias", "first_output", "output_in_an_object", "sparse_output",
    "added_loss",
]  # fmt: skip


VALUES = ["first_value", "value_in_an_object", "sparse_value", "added_value"]


DISCRETE = ["integer_output", "sparse_indices", "row_splits", "state"]


@dataclasses.dataclass
class Box:
    value: object


class Everything(keras.layers.Layer):
    """Has a place of every kind. `place` is corrupted whenever `when(x)` holds."""

    def __init__(self, place, when, dense=False, **options):
        super().__init__(autocast=False, **options)
        self.place, self.when, self.dense = place, when, dense
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True
        self.kernel = self.add_weight((3, 3), keras.initializers.Constant(normal(3, 3) / 2))
        self.bias = self.add_weight((3,), "zeros")
        self.count = self.add_weight((), "zeros", trainable=False)

    def compute_mask(self, *_):
        return None

    def call(self, x, nest, boxed, odd, *, gain):
        place = self.place if self.when(x) else None

        def at(name, tensor):
            return steeper(tf.convert_to_tensor(tensor), 1.5) if name == place else tensor

        def shifted(name):
            return int(name == place)

        total = at("input", x) * at("keyword", gain) + at("in_a_list", nest[0])
        total += at("in_a_dict", nest[1]["key"]) + at("in_an_object", boxed.value)
        if not self.dense:
            total += at("sparse_input", odd[0].values) + at("ragged_input", odd[1].flat_values)
        if (kept := getattr(x, "_keras_mask", None)) is not None:
            total += at("masked_path", x) * tf.cast(kept, x.dtype)[:, None]
        kernel, bias = (tf.cast(w, x.dtype) for w in (self.kernel, self.bias))
        y = tf.sin(total / 4 @ at("kernel", kernel) + at("bias", bias))
        self.add_loss(tf.reduce_sum(at("added_loss", y) ** 2) + shifted("added_value"))
        self.count.assign_add(1.0 + shifted("state"))
        boxed = Box(at("output_in_an_object", 2 * y) + shifted("value_in_an_object"))
        outputs = [at("first_output", y) + shifted("first_value"), boxed]
        if self.dense:
            return outputs
        values = at("sparse_output", y[0]) + shifted("sparse_value")
        sparse = tf.SparseTensor([[0], [1], [2 + shifted("sparse_indices")]], values, [4])
        ragged = tf.RaggedTensor.from_row_splits(y[1], [0, 1 + shifted("row_splits"), 3])
        return [*outputs, sparse, ragged, tf.constant(2**53 + shifted("integer_output"))]


def arguments(dense=False):
    x, *rest = (tf.constant(normal(4, 3, seed=seed, dtype="float32")) for seed in range(4))
    x._keras_mask = tf.constant([True, True, False, True])
    row = normal(3, seed=5, dtype="float32")
    odd = (
        tf.SparseTensor([[0], [1], [3]], row, [4]),
        tf.RaggedTensor.from_row_splits(row, [0, 1, 3]),
    )
    nest = [rest[0], {"key": rest[1]}]
    return (x, nest, Box(rest[2]), None if dense else odd), {"gain": tf.constant(row[:1] + 2)}


def running(check, when, dense=False, **options):
    def run(place):
        args, kwargs = arguments(dense)
        return check(Everything(place, when(), dense), args, kwargs=kwargs, **options)

    return run


def always():
    return lambda x: True


def traced():
    return lambda x: not tf.executing_eagerly()


def now_and_then():
    turns = itertools.cycle([False, True])
    return lambda x: next(turns)


def on_replicas():
    return lambda x: tf.distribute.get_replica_context().num_replicas_in_sync > 1


def values(place):
    args, kwargs = arguments()
    actual, expected = (Everything(p, always()).call(*args, **kwargs) for p in (place, None))
    return gradcheck.check_values(actual, expected)


def search(place):
    (x, *rest), kwargs = arguments()
    inputs, layer = st.just((x, *rest)), Everything(place, always())
    return gradcheck.search(
        layer, inputs, dtype="float32", examples=1, kwargs=kwargs, exhaustive=False
    )


def reversible(place):
    gain = tf.Variable(np.array([2.0, 0.5, -1.5]))

    def at(name):
        return 1.5 if name == place else 1.0

    def backward(y, dy):
        (a, b), (da, db) = (y[0] / gain, y[1] - y[0] / gain), dy
        gradients = [at("input") * (da * gain + db), at("second_input") * db]
        return [at("returned_input") * a, b], gradients, [at("kernel") * tf.reduce_sum(da * a, 0)]

    def inverse(y):
        return at("inverse") * y[0] / gain, at("second_inverse") * (y[1] - y[0] / gain)

    args = normal(4, 3), normal(4, 3, seed=1)
    return gradcheck.check_reversible(
        lambda a, b: (a * gain, a + b), inverse, args, backward=backward
    )


def train_step(place):
    layer, (args, kwargs) = Everything(place, always(), dense=True), arguments(dense=True)

    class Model(keras.Model):
        def call(self, x):
            first, boxed = self.layer(x, *args[1:], **kwargs)
            return first, boxed.value

    model = Model()
    model.layer = layer
    model.compile("sgd", ["mse", "mse"])
    return gradcheck.check_train_step(model, args[0], (normal(4, 3), normal(4, 3, seed=1)))


def without(places, *words):
    return [place for place in places if not any(word in place for word in words)]


REVERSIBLE = ["input", "second_input", "returned_input", "kernel", "inverse", "second_inverse"]


FLOATS = GRADIENTS + VALUES


CHECKS = {
    "check": (running(gradcheck.check, always), GRADIENTS),
    "check_by_probes": (running(gradcheck.check, always, exhaustive=False), GRADIENTS),
    "blame": (running(gradcheck.blame, always), GRADIENTS),
    "search": (search, without(GRADIENTS, "masked")),
    "check_precision": (
        running(gradcheck.check_precision, lambda: lambda x: x.dtype.size == 2),
        FLOATS,
    ),
    "check_backends": (
        running(gradcheck.check_backends, traced, backends=["eager", "function"]),
        FLOATS + DISCRETE,
    ),
    "check_determinism": (running(gradcheck.check_determinism, now_and_then), FLOATS + DISCRETE),
    "check_contexts": (
        running(gradcheck.check_contexts, traced, contexts=["dynamic_shapes"]),
        FLOATS,
    ),
    "check_replicas": (
        running(gradcheck.check_replicas, on_replicas, dense=True),
        [*without(FLOATS, "sparse", "ragged"), "state"],
    ),
    "check_values": (values, without(VALUES + DISCRETE, "added", "state")),
    "check_reversible": (reversible, REVERSIBLE),
    "check_train_step": (
        train_step,
        ["kernel", "bias", "first_output", "output_in_an_object", "added_loss"],
    ),
}


@pytest.mark.parametrize("check", CHECKS)
def test_it_passes_without_corruption(check):
    assert CHECKS[check][0](None)


@pytest.mark.parametrize(("check", "place"), [(c, p) for c in CHECKS for p in CHECKS[c][1]])
@pytest.mark.one_in(3)
def test_one_corrupt_place_is_no_pass(check, place):
    assert CHECKS[check][0](place).verdict == "fail"


def test_every_check_has_a_row():
    assert {name for name in gradcheck.__all__ if name.startswith("check")} <= set(CHECKS)
