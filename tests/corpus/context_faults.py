"""Functions that are right in one call and wrong in a program.

Each builder takes `wrong`, and returns the faulty function or its right twin, and its arguments.
"""

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from inputs import normal


def static_batch_size(wrong):
    """The backward pass takes an unknown batch size for 1."""

    @tf.custom_gradient
    def mean_square(x):
        def backward(dy):
            count = (x.shape[0] or 1) if wrong else tf.cast(tf.shape(x)[0], x.dtype)
            return 2 * x * dy / count

        return tf.reduce_mean(x * x, axis=0), backward

    return mean_square, (normal(5, 3),)


class Gate(tf.Module):
    """If wrong, the backward pass reads the output of the latest call."""

    def __init__(self, wrong):
        self.wrong = wrong

    def __call__(self, x):
        @tf.custom_gradient
        def gate(x):
            own = tf.sigmoid(x)
            if self.wrong:
                self.latest = own

            def backward(dy):
                y = self.latest if self.wrong else own
                return dy * y * (1 - y)

            return own, backward

        return gate(x)


def state_on_self(wrong):
    return Gate(wrong), (normal(4, 3),)


class Stretch(tf.Module):
    """If wrong, it gives its old answer for the same tensor, even after its variable has
    changed."""

    def __init__(self, wrong):
        self.wrong = wrong
        self.log_scale = tf.Variable(normal(3, seed=1))
        self.question = self.answer = None

    def __call__(self, x):
        if self.wrong and x is self.question:
            return self.answer
        y = x * tf.exp(self.log_scale)
        if self.wrong:
            self.question, self.answer = x, y
        return y


def cache_by_tensor(wrong):
    return Stretch(wrong), (normal(2, 3),)


class Projection(tf.Module):
    """If wrong, the backward pass keeps the first transpose that it made of the kernel."""

    def __init__(self, wrong):
        self.wrong = wrong
        self.kernel = tf.Variable(normal(3, 2, seed=1))
        self.transposes = {}

    def __call__(self, x):
        if self.wrong and str(id(self.kernel)) not in self.transposes:
            with tf.init_scope():
                self.transposes[str(id(self.kernel))] = tf.transpose(self.kernel)

        @tf.custom_gradient
        def project(x, kernel):
            def backward(dy):
                back = self.transposes[str(id(self.kernel))] if self.wrong else tf.transpose(kernel)
                return dy @ back, tf.transpose(x) @ dy

            return x @ kernel, backward

        return project(x, tf.convert_to_tensor(self.kernel))


def cache_by_variable(wrong):
    return Projection(wrong), (normal(4, 3),)


def overwritten_buffer(wrong):
    """The backward pass builds its result in the buffer that the forward pass saved."""

    @tf.custom_gradient
    def log_sum_exp(x):
        saved = {"weights": tf.nn.softmax(x)}

        def backward(dy):
            dx = saved["weights"] * tf.expand_dims(dy, -1)
            if wrong:
                saved["weights"] = dx
            return dx

        return tf.reduce_logsumexp(x, -1), backward

    return log_sum_exp, (normal(4, 3),)


def sparse_rows_overwritten(wrong):
    """A sparse upstream gradient is made dense by a scatter that loses repeated rows."""

    @tf.custom_gradient
    def squash(table):
        def backward(dy):
            if wrong and isinstance(dy, tf.IndexedSlices):
                dy = tf.tensor_scatter_nd_update(
                    tf.zeros_like(table), dy.indices[:, None], dy.values
                )
            return tf.convert_to_tensor(dy) / tf.cosh(table) ** 2

        return tf.tanh(table), backward

    return squash, (normal(6, 3),)


def sparse_upstream_sliced(wrong):
    """The backward pass slices its upstream gradient, which IndexedSlices does not allow."""

    @tf.custom_gradient
    def flip(x):
        return x[:, ::-1], lambda dy: (dy if wrong else tf.convert_to_tensor(dy))[:, ::-1]

    return flip, (normal(5, 4),)


def zero_upstream_rescaled(wrong):
    """Each upstream gradient is divided by its largest entry, which is 0 for an unused output."""

    def rescaled(dy, slope):
        dy = tf.convert_to_tensor(dy)
        size = tf.reduce_max(tf.abs(dy))
        size = size if wrong else tf.where(size > 0, size, tf.ones_like(size))
        return dy / size * slope * size

    @tf.custom_gradient
    def sin_and_cos(x):
        sin, cos = tf.sin(x), tf.cos(x)
        return (sin, cos), lambda dsin, dcos: rescaled(dsin, cos) - rescaled(dcos, sin)

    return sin_and_cos, (normal(24, 32),)


def inference_shortcut(wrong):
    """The path that is taken when no tape is recording leaves out a constant."""

    def log_density(x):
        if wrong and not record.could_possibly_record():
            return -x * x / 2
        return -x * x / 2 - float(np.log(2 * np.pi)) / 2

    return log_density, (normal(4, 3),)


def shared_workspace(wrong):
    """The backward pass works in one variable, which the rows of `tape.jacobian` then share."""
    workspace = tf.Variable(tf.zeros((3, 4), tf.float64), trainable=False)

    @tf.custom_gradient
    def sine(x):
        def backward(dy):
            if wrong:
                workspace.assign(tf.convert_to_tensor(dy))
            return (workspace if wrong else tf.convert_to_tensor(dy)) * tf.cos(x)

        return tf.sin(x), backward

    return sine, (normal(3, 4),)


def rule_dropped_by_vectorized_map(wrong):
    """`tf.vectorized_map` differentiates the body of a custom gradient, and here that is opaque."""

    @tf.custom_gradient
    def cube(x):
        body = x * x * x
        return tf.stop_gradient(body) if wrong else body, lambda dy: 3 * x * x * dy

    return cube, (normal(4, 3),)


def rule_in_a_loop(wrong):
    """A SavedModel cannot hold a rule that reads a tensor of a loop's body."""

    @tf.custom_gradient
    def sine(x):
        return tf.sin(x), lambda dy: tf.cos(x) * dy

    step = sine if wrong else tf.sin

    def two_steps(x):
        return tf.while_loop(lambda k, _: k < 2, lambda k, v: (k + 1, v + step(v)), (0, x))[1]

    return two_steps, (normal(3, 4),)


CONTEXT_FAULTS = [
    (static_batch_size, "dynamic_shapes"),
    (state_on_self, "reuse"),
    (cache_by_tensor, "reuse"),
    (cache_by_variable, "reuse"),
    (overwritten_buffer, "second_backward"),
    (sparse_rows_overwritten, "sparse_upstream"),
    (sparse_upstream_sliced, "sparse_upstream"),
    (zero_upstream_rescaled, "unused_output"),
    (inference_shortcut, "no_tape"),
    (shared_workspace, "vectorized"),
    (rule_dropped_by_vectorized_map, "vectorized"),
    (rule_in_a_loop, "saved_model"),
]
