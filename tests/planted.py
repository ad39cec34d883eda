"""Wraps a right function so that its backward pass makes one chosen mistake."""

import contextlib
import functools

import numpy as np
import tensorflow as tf


def with_backward(fn, spoil):
    """`fn` of one tensor, whose gradient is `spoil(pull, dy, x)`; `pull(dy)` is the right one."""

    @tf.custom_gradient
    def planted(x):
        def backward(dy):
            def pull(upstream):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = fn(x)
                gradient = tape.gradient(y, x, upstream, unconnected_gradients="zero")
                return tf.convert_to_tensor(gradient)

            return spoil(pull, tf.convert_to_tensor(dy), x)

        return fn(x), backward

    return planted


def scaled(fn, factor):
    return with_backward(fn, lambda pull, dy, x: pull(dy) * factor)


def steeper_in_every_mode(x, factor):
    """Forward mode passes a custom gradient by, and a saved loop cannot hold one."""
    return x + (factor - 1) * (x - tf.stop_gradient(x))


def masked(fn, keep):
    return with_backward(fn, lambda pull, dy, x: pull(dy) * tf.cast(keep, x.dtype))


def dropped(fn, shape, index):
    keep = np.ones(shape, np.float32)
    keep[index] = 0
    return masked(fn, keep)


def one_wrong_entry(fn, row, column, amount):
    """Adds `amount` to one entry of the flattened Jacobian."""

    def spoil(pull, dy, x):
        extra = tf.one_hot(column, tf.size(x), dtype=x.dtype) * amount
        return pull(dy) + tf.reshape(extra, x.shape) * tf.cast(tf.reshape(dy, [-1])[row], x.dtype)

    return with_backward(fn, spoil)


def ignoring_upstream(fn):
    return with_backward(fn, lambda pull, dy, x: pull(tf.ones_like(dy)))


def unsigned_upstream(fn):
    return with_backward(fn, lambda pull, dy, x: pull(tf.abs(dy)))


def normal(*shape, dtype="float64", seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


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
