"""A pass must have looked at every tensor that a call takes or gives."""

import dataclasses
import textwrap
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import gradcheck
from commands import python
from inputs import normal
from pairs import outcome, right_and_wrong
from planted import steeper


def outcome_or_exception(*args):
    """`outcome` of `check`, or the name of what it raised, without a traceback of a thousand
    frames.
    """
    try:
        return outcome(gradcheck.check, *args)
    except Exception as error:
        return type(error).__name__


def test_a_cyclic_argument_is_refused():
    """A list that holds itself is a UsageError."""
    items = [normal(3)]
    items.append(items)
    assert outcome_or_exception(lambda items: tf.sin(items[0]), (items,)) == "refused"


@pytest.mark.parametrize(
    "depth, allowed", [(10, ["pass"]), (5000, ["pass", "refused"])], ids=["10", "5000"]
)
def test_a_deep_nest_is_checked_or_refused(depth, allowed):
    """A nest that is too deep to walk is a UsageError, not a RecursionError."""
    nest = []
    for _ in range(depth):
        nest = [nest]
    assert outcome_or_exception(lambda x, nest: tf.sin(x), (normal(3), nest)) in allowed


def test_longdouble_is_refused():
    """An array of a type that TensorFlow lacks is a UsageError."""
    assert outcome_or_exception(tf.sin, normal(3, dtype=np.longdouble)) == "refused"


def test_an_exhaustive_check_of_a_million_entries_is_refused(tmp_path):
    """exhaustive=True on 1,000,000 entries is a UsageError at once; the default check of them
    passes.
    """
    source = """
        import signal

        import numpy as np
        import tensorflow as tf

        import gradcheck

        x = np.random.default_rng(0).normal(size=(1000, 1000))
        print(gradcheck.check(tf.sin, x).verdict, flush=True)
        signal.alarm(10)
        try:
            gradcheck.check(tf.sin, x, exhaustive=True)
        except gradcheck.UsageError:
            signal.alarm(0)
            print("refused")
    """
    assert python("-c", textwrap.dedent(source), cwd=tmp_path).stdout.split() == ["pass", "refused"]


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
        return tf.sin(x) * steeper(value, factor)

    def returns(x):
        return tf.sin(x), container(tf.exp(steeper(x, factor)))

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
        return tf.reduce_sum(steeper(x, self.factor) * keep, 1) / tf.reduce_sum(keep, 1)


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
        self.add_loss(tf.reduce_sum(steeper(x, self.factor) ** 2))
        return tf.tanh(x)


@right_and_wrong(-1)
def test_losses_that_a_layer_adds_are_outputs(factor, verdict):
    """The gradient of an add_loss term is checked along with that of the layer's output."""
    assert gradcheck.check(Penalised(factor), normal(3, 4)).verdict == verdict


def test_a_cache_by_tensor_does_not_hide_a_weight():
    gain, cache = tf.Variable(normal(3)), {}

    def fn(x):
        return cache.setdefault(x.ref(), x * steeper(tf.identity(gain), 2))

    assert gradcheck.check(fn, normal(3, seed=1), wrt=[gain]).verdict == "fail"


@right_and_wrong(2)
def test_a_linear_operator_is_opened(factor, verdict):
    assert (
        gradcheck.check(
            lambda x: tf.linalg.LinearOperatorDiag(steeper(x, factor)), normal(2)
        ).verdict
        == verdict
    )


def test_an_iterator_among_the_outputs_is_refused():
    assert outcome(gradcheck.check, lambda x: (x, map(tf.sin, [x])), normal(2)) == "refused"


def test_a_slot_that_a_property_hides_is_no_state():
    """mpmath's constants are like this, and SymPy brings them within reach of a compiled model."""

    class Number:
        __slots__ = ("digits",)

    class Constant(Number):
        digits = property(lambda self: [3, 1, 4])

    layer = torch.nn.Linear(2, 2)
    layer.pi = Constant()
    assert gradcheck.check(layer, torch.ones(2))
