"""A pass must have looked at everything: containers, structures, masks and added losses."""

import dataclasses
import itertools
import json
import textwrap
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from commands import gradcheck_command
from planted import normal
from twins import (
    EAGER_AND_FUNCTION,
    GAPS,
    outcome,
    right_and_wrong,
    scaled,
    scaled_if_traced,
    scaled_in_16_bits,
)

# A variable in `wrt`


@right_and_wrong(3)
@pytest.mark.parametrize("listed", [True, False], ids=["in_a_list", "alone"])
def test_precision_compares_a_variable_in_wrt(listed, factor, verdict):
    """The 16-bit gradient of a variable that is an argument and is named in `wrt` is compared."""
    gain = tf.Variable(normal(4, dtype="float32"))

    def fn(x, gain):
        return tf.tanh(x * scaled_in_16_bits(tf.convert_to_tensor(gain), factor))

    args = normal(3, 4, seed=1, dtype="float32"), gain
    assert gradcheck.check_precision(fn, args, wrt=[gain] if listed else gain).verdict == verdict


# The structure of sparse and ragged tensors


def sparse(values, shift):
    return tf.SparseTensor([[0, 0], [1, 1], [2, 1 + shift]], values, [3, 3])


def ragged(values, shift):
    return tf.RaggedTensor.from_row_splits(values, [0, 1 + shift, 3])


STRUCTURES = pytest.mark.parametrize("build", [sparse, ragged])


@GAPS
@STRUCTURES
def test_values_compares_structure(build, gap, verdict):
    """The same numbers at other indices, or in other rows, are another tensor."""
    assert gradcheck.check_values(build(normal(3), gap), build(normal(3), 0)).verdict == verdict


@GAPS
@STRUCTURES
def test_backends_compares_structure(build, gap, verdict):
    """Indices or row splits that change in a traced function fail."""

    def fn(x):
        return build(tf.sin(x), 0 if tf.executing_eagerly() else gap)

    assert gradcheck.check_backends(fn, normal(3), backends=EAGER_AND_FUNCTION).verdict == verdict


@GAPS
@STRUCTURES
def test_determinism_compares_structure(build, gap, verdict):
    """Indices or row splits that change between runs fail."""
    shifts = itertools.cycle([0, gap])
    result = gradcheck.check_determinism(lambda x: build(tf.sin(x), next(shifts)), normal(3))
    assert result.verdict == verdict


# What a reversible block's backward pass returns


@right_and_wrong(-7)
def test_reversible_compares_the_x_that_backward_returns(factor, verdict):
    """In (x, dx, dw), x is compared with the input: the block before this one receives it."""
    gain = tf.Variable(np.array([2.0, 0.5, -1.5]))

    def backward(y, dy):
        x = y / gain
        return factor * x, dy * gain, [tf.reduce_sum(dy * x, 0)]

    x = normal(4, 3)
    result = gradcheck.check_reversible(
        lambda x: x * gain, lambda y: y / gain, x, backward=backward
    )
    assert result.verdict == verdict


def shift_by(x, shift):
    return 2 * x + tf.sin(shift)


def shift_back(y, shift):
    return (y - tf.sin(shift)) / 2


def test_reversible_does_not_pass_without_the_gradient_of_an_input():
    """A backward pass that returns nothing for a float input, here a keyword one, does not pass."""
    options = {"backward": lambda y, dy, shift: 2 * dy, "kwargs": {"shift": normal(3, seed=1)}}
    assert outcome(gradcheck.check_reversible, shift_by, shift_back, normal(3), **options) != "pass"


def test_reversible_passes_with_the_gradient_of_every_input():
    """A backward pass that returns the right gradient for both inputs passes."""

    def backward(y, dy, shift):
        return 2 * dy, dy * tf.cos(shift)

    args = normal(3), normal(3, seed=1)
    assert (
        gradcheck.check_reversible(shift_by, shift_back, args, backward=backward).verdict == "pass"
    )


# Tensors inside containers


@dataclasses.dataclass
class Record:
    value: tf.Tensor


class Extension(tf.experimental.ExtensionType):
    value: tf.Tensor


class Plain:
    def __init__(self, value):
        self.value = value


class Attrs:
    """What `attrs.define` makes, as far as `tf.nest` is concerned."""

    __slots__ = ("value",)
    __attrs_attrs__ = (types.SimpleNamespace(name="value"),)

    def __init__(self, value):
        self.value = value


def namespace(value):
    return types.SimpleNamespace(value=value)


def tensor_array(value):
    return tf.TensorArray(value.dtype, size=1, clear_after_read=False).write(0, value)


def check_with_container(container, place, factor):
    """One tensor is in the open and is right. The one in the container has `factor` on its
    gradient.
    """

    def takes(x, box):
        value = box.read(0) if isinstance(box, tf.TensorArray) else box.value
        return tf.sin(x) * scaled(value, factor)

    def returns(x):
        return tf.sin(x), container(tf.exp(scaled(x, factor)))

    if place == "argument":
        return outcome(
            gradcheck.check, takes, (normal(3), container(tf.constant(normal(3, seed=1))))
        )
    return outcome(gradcheck.check, returns, normal(3))


PLACES = pytest.mark.parametrize("place", ["argument", "output"])


@right_and_wrong(2)
@PLACES
@pytest.mark.parametrize("container", [Record, Extension, Attrs, namespace])
def test_tensors_in_records_are_checked(container, place, factor, verdict):
    """A tensor in a dataclass, extension type, attrs class or namespace is checked like any
    other."""
    assert check_with_container(container, place, factor) == verdict


@right_and_wrong(2)
@PLACES
@pytest.mark.parametrize("container", [Plain, tensor_array])
def test_tensors_in_other_objects_are_checked_or_refused(container, place, factor, verdict):
    """A tensor in a plain object or a TensorArray is checked, or the call raises a UsageError."""
    assert check_with_container(container, place, factor) in (verdict, "refused")


# Checks with nothing to compare


def test_determinism_does_not_pass_on_nan():
    """Outputs that are all NaN show nothing about determinism."""
    assert gradcheck.check_determinism(tf.sqrt, np.array([1.0, 4.0])).verdict == "pass"
    assert gradcheck.check_determinism(tf.sqrt, np.array([-1.0, -4.0])).verdict != "pass"


def test_one_replica_is_refused():
    """replicas=1 compares one device with itself, so it is a UsageError."""
    with pytest.raises(gradcheck.UsageError, match="replicas"):
        gradcheck.check_replicas(tf.sin, normal(4, 2), replicas=1)


# Keras masks and losses


class MaskedMean(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def compute_mask(self, inputs, mask=None):
        return None

    def call(self, x, mask=None):
        if mask is None:
            return tf.reduce_mean(x, 1)
        keep = tf.cast(mask, x.dtype)[..., None]
        return tf.reduce_sum(scaled(x, self.factor) * keep, 1) / tf.reduce_sum(keep, 1)


@right_and_wrong(2)
def test_an_implicit_keras_mask_reaches_the_layer(factor, verdict):
    """An argument that carries a Keras mask is checked on the layer's masked path."""
    table = keras.initializers.RandomNormal(stddev=1, seed=0)
    embed = keras.layers.Embedding(5, 3, embeddings_initializer=table, mask_zero=True)
    assert (
        gradcheck.check(MaskedMean(factor), embed(np.array([[1, 2, 0], [3, 0, 0]]))).verdict
        == verdict
    )


class Penalised(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__(dtype="float64")
        self.factor = factor

    def call(self, x):
        self.add_loss(tf.reduce_sum(scaled(x, self.factor) ** 2))
        return tf.tanh(x)


@right_and_wrong(-1)
def test_losses_that_a_layer_adds_are_outputs(factor, verdict):
    """The gradient of an add_loss term is checked along with that of the layer's output."""
    assert gradcheck.check(Penalised(factor), normal(3, 4)).verdict == verdict


# Functions that need AutoGraph, or cannot be traced


@right_and_wrong(2)
def test_backends_runs_a_function_that_uses_len(factor, verdict):
    """tf.function can run len(x), so the traced backend is compared."""

    def fn(x):
        return tf.sin(scaled_if_traced(x, factor)) / len(x)

    assert (
        gradcheck.check_backends(fn, normal(3, 2), backends=EAGER_AND_FUNCTION).verdict == verdict
    )


def test_a_registered_op_is_not_skipped_for_its_own_python(tmp_path):
    """The traced case of an op that uses len(x) is judged, and a backend that an op lists has to
    run.
    """
    source = """
        import numpy as np
        import tensorflow as tf

        import gradcheck

        options = {"dtypes": ["float64"], "backends": ["eager", "function"]}
        register = gradcheck.register(inputs=[np.array([0.5, 2.0])], **options)


        @register
        def right(x):
            return tf.sin(x) / len(x)


        @register
        def wrong(x):
            return tf.sin(x if tf.executing_eagerly() else tf.stop_gradient(x)) / len(x)


        @register
        def untraceable(x):
            return tf.sin(x) / x.numpy().size
    """
    (tmp_path / "ops.py").write_text(textwrap.dedent(source))
    done = gradcheck_command("run", "ops.py", "--report", "out", cwd=tmp_path)
    results = json.loads((tmp_path / "out/report.json").read_text())["results"]
    traced = {
        r["op"]: r["test_outcome"] for r in results if "function" in r["id"].rpartition("[")[2]
    }
    assert traced == {"right": "passed", "wrong": "failed", "untraceable": "failed"}
    assert done.returncode == 1


def test_a_cache_by_tensor_does_not_hide_a_weight():
    gain, cache = tf.Variable(normal(3)), {}

    def fn(x):
        return cache.setdefault(x.ref(), x * scaled(tf.identity(gain), 2))

    assert gradcheck.check(fn, normal(3, seed=1), wrt=[gain]).verdict == "fail"


@right_and_wrong(2)
def test_a_linear_operator_is_opened(factor, verdict):
    assert (
        gradcheck.check(
            lambda x: tf.linalg.LinearOperatorDiag(scaled(x, factor)), normal(2)
        ).verdict
        == verdict
    )


def test_an_iterator_among_the_outputs_is_refused():
    assert outcome(gradcheck.check, lambda x: (x, map(tf.sin, [x])), normal(2)) == "refused"
