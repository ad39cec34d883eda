"""Branches, loops, functions and the ops that carry values through them."""

from typing import Any

import keras
import tensorflow as tf

from gradcheck import array, indices
from gradcheck.audit.declare import VECTOR, register_op, traced


def cond(x: Any) -> Any:
    return tf.cond(x[0] > 0.25, lambda: tf.sin(x), lambda: x * x)


def switch(x: Any, branch: Any) -> Any:
    return tf.switch_case(branch, [lambda: tf.sin(x), lambda: x * x, lambda: -x])


def loop(x: Any) -> Any:
    return tf.while_loop(lambda k, _: k < 3, lambda k, y: (k + 1, tf.sin(y) * x), (0, x))[1]


def stateful(flow: Any) -> Any:
    """Reading a variable in the body selects the stateful form of an op."""

    def factory(dtype: Any) -> Any:
        gain = tf.Variable(1.5, dtype=dtype)
        return traced(lambda x: flow(lambda: tf.sin(x * gain), x))

    return factory


def repeated(body: Any, x: Any) -> Any:
    return tf.while_loop(lambda k, _: k < 2, lambda k, y: (k + 1, y * body()), (0, x))[1]


def with_diagnostic(x: Any) -> Any:
    """Callers keep the first output. The second is singular at zero."""
    return 2 * x, tf.math.log(x * x)


@tf.custom_gradient
def opaque_square(x: Any) -> Any:
    return tf.stop_gradient(x * x), lambda dy: 2 * x * dy


def optional(x: Any) -> Any:
    return tf.experimental.Optional.from_value(tf.sin(x)).get_value()


def rematerialised_dropout(dtype: str) -> Any:
    dropout = keras.layers.Dropout(0.5, seed=3, dtype=dtype)
    return keras.remat(lambda x: dropout(x, training=True))


def recomputed_dropout(dtype: Any) -> Any:
    generator = tf.random.Generator.from_seed(5)
    return tf.recompute_grad(lambda x: x * tf.cast(generator.uniform(x.shape) > 0.5, dtype))


traced_diagnostic = traced(with_diagnostic)
THREE = array(3)

register_op("cond", traced(cond), THREE)
register_op("switch_case", traced(switch), THREE, indices((), below=3))
register_op("while_loop", traced(loop), THREE)
register_op("cond_stateful", stateful(lambda body, x: tf.cond(x[0] < 9, body, lambda: x)), THREE, examples=8)
register_op(
    "switch_case_stateful",
    stateful(lambda body, x: tf.switch_case(tf.cast(x[0] > 9, tf.int32), [body, lambda: x])),
    THREE,
    examples=8,
)
register_op("while_loop_stateful", stateful(repeated), THREE, examples=8)
register_op("map_fn", traced(lambda x: tf.map_fn(tf.sin, x)), THREE)
register_op("scan", traced(lambda x: tf.scan(lambda a, b: tf.sin(a) * b, x)), THREE)
register_op("foldl", traced(lambda x: tf.foldl(lambda a, b: tf.sin(a) * b, x)), THREE)
register_op("vectorized_map", traced(lambda x: tf.vectorized_map(tf.sin, x)), THREE)
register_op("vectorized_map_custom_gradient", traced(lambda x: tf.vectorized_map(opaque_square, x)), THREE)
register_op("function_unused_output", lambda x: traced_diagnostic(x)[0], THREE)
register_op("map_fn_unused_output", traced(lambda x: tf.map_fn(with_diagnostic, x, fn_output_signature=(x.dtype,) * 2)[0]), THREE)
register_op("where_dead_branch", lambda x: tf.where(x > 0, 3 * x, 1 / (x - 2)), VECTOR)
register_op("recompute_grad", tf.recompute_grad(lambda x: tf.sin(x) * x), VECTOR)
register_op("recompute_grad_dropout", recomputed_dropout, array(6))
register_op("keras_remat_dropout", rematerialised_dropout, array(6))
register_op("py_function", traced(lambda x: tf.py_function(tf.sin, [x], x.dtype)), THREE)
register_op("optional", traced(optional), THREE)
