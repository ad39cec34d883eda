"""Wraps a right function so that its backward pass makes one chosen mistake."""

import contextlib
import functools

import numpy as np
import tensorflow as tf

from dialects import dialect

TF = dialect("tensorflow")
with_backward, scaled, masked, dropped = TF.with_backward, TF.scaled, TF.masked, TF.dropped
one_wrong_entry, layer_norm = TF.one_wrong_entry, TF.layer_norm
ignoring_upstream, unsigned_upstream = TF.ignoring_upstream, TF.unsigned_upstream


def steeper_in_every_mode(x, factor):
    """Forward mode passes a custom gradient by, and a saved loop cannot hold one."""
    return x + (factor - 1) * (x - tf.stop_gradient(x))


def dense_stack(depth, width, activation=tf.tanh, gain=1.0, dtype="float32", spoil=None):
    """A plain stack, whose early layers barely reach the output, and its weights in order.

    `spoil` maps positions among the weights to the function that each is read through.
    """
    rng = np.random.default_rng(1)
    shapes = [((width, width), gain / width**0.5), (width, 0.1)] * depth
    weights = [
        tf.Variable((rng.normal(size=shape) * scale).astype(dtype), name=f"w{k}")
        for k, (shape, scale) in enumerate(shapes)
    ]

    def model(x):
        read = [(spoil or {}).get(k, tf.identity)(w + 0) for k, w in enumerate(weights)]
        for kernel, bias in zip(read[::2], read[1::2], strict=True):
            x = activation(x @ kernel + bias)
        return x

    return model, weights


def steeper(x, factor):
    """The identity, with its gradient multiplied by `factor`."""

    @tf.custom_gradient
    def steep(x):
        return tf.identity(x), lambda dy: tf.convert_to_tensor(dy) * factor

    return steep(x)


@contextlib.contextmanager
def spoiled_layer(layer, factor=1.01):
    """Makes one layer's backward pass too steep."""
    call = layer.call
    layer.call = functools.wraps(call)(lambda *a, **k: steeper(call(*a, **k), factor))
    try:
        yield
    finally:
        del layer.call


@contextlib.contextmanager
def dropped_weight(weight):
    """Makes one Keras weight hand on no gradient."""
    kind = type(weight)

    class Stopped(kind):
        def __tf_tensor__(self, dtype=None, name=None):
            return tf.stop_gradient(super().__tf_tensor__(dtype, name))

    weight.__class__ = Stopped
    try:
        yield
    finally:
        weight.__class__ = kind


def sine_to_third_order(wrong):
    """A chain of rules, of which the third has lost its sign if wrong."""

    @tf.custom_gradient
    def second(x):
        return -tf.sin(x), lambda dy: (1 if wrong else -1) * tf.cos(x) * dy

    @tf.custom_gradient
    def first(x):
        return tf.cos(x), lambda dy: second(x) * dy

    @tf.custom_gradient
    def sine(x):
        return tf.sin(x), lambda dy: first(x) * dy

    return sine


def unrecorded(fn):
    """The same values and gradients, with no recording to be had."""

    def hidden(x):
        copy = tf.constant(x.numpy())
        return fn(copy + (x - copy))

    return hidden
