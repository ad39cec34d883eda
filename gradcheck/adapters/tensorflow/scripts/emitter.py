"""Writes TensorFlow's objects and derivatives as source."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow import private
from gradcheck.frameworks.emitter import Dialect, Emitter
from gradcheck.frameworks.nests import to_numpy

_HELPERS = """\
def tensor(array):
    return tf.constant(array)


def numbers(tensor):
    return tf.convert_to_tensor(tensor).numpy()


def shift(sources, k, change):
    if isinstance(sources[k], tf.Variable):
        sources[k].assign_add(change)
    else:
        sources[k] += change
"""
_REVERSE = """\
    with tf.GradientTape() as tape:
        tape.watch(own)
        outputs = [tf.identity(y) for y in function(own)]
    found = tape.gradient(outputs, own, vectors, unconnected_gradients="zero")
    return [tf.convert_to_tensor(g) for g in found]
"""
_IN_A_GRAPH = """\
    return tf.gradients(function(own), own, vectors, unconnected_gradients="zero")
"""
_FORWARD = """\
    with tf.autodiff.ForwardAccumulator(own, vectors) as accumulator:
        outputs = function(own)
    return [tf.convert_to_tensor(t) for t in accumulator.jvp(outputs, unconnected_gradients="zero")]
"""


class TensorFlowEmitter(Emitter):
    aliases = {"tensorflow": "tf"}
    namespaces = (
        "tf", "tf.nn", "tf.math", "tf.linalg", "tf.image", "tf.signal", "tf.raw_ops", "tf.sparse",
        "tf.math.special", "tf.experimental.numpy", "tf.compat.v1", "tf.compat.v1.nn",
        "tf.compat.v1.image",
    )  # fmt: skip
    dialect = Dialect(
        _HELPERS,
        _REVERSE,
        _FORWARD,
        {
            "function": "@tf.function",
            "graph": "@tf.function",
            "xla": "@tf.function(jit_compile=True)",
        },
        {("graph", "reverse"): _IN_A_GRAPH},
        repeatable="tf.config.experimental.enable_op_determinism()",
    )

    def source_for(self, given: Any, values: str) -> str:
        if not isinstance(given, tf.RaggedTensor | tf.SparseTensor):
            return values
        method = "with_flat_values" if isinstance(given, tf.RaggedTensor) else "with_values"
        return f"{self.expression(given)}.{method}({values})"

    def _own_plain(self, value: Any) -> str | None:
        if isinstance(value, tf.DType):
            return f"tf.{value.name}"
        if isinstance(value, tf.TensorShape):
            return f"tf.TensorShape({value.as_list()})"
        if isinstance(value, tf.SparseTensor):
            parts = (value.indices, value.values, value.dense_shape)
            return "tf.SparseTensor" + self.expression(parts)
        if isinstance(value, tf.RaggedTensor):
            return "tf.RaggedTensor.from_row_splits" + self.expression(
                (value.values, value.row_splits)
            )
        if isinstance(value, tf.Tensor) and not isinstance(value, tf.Variable):
            return f"tf.constant({self._array(to_numpy(value))})"
        return None

    def _own_object(self, value: Any, hint: str) -> str | None:
        if isinstance(value, tf.Variable):
            return self._variable(value, hint, "tf.Variable")
        if isinstance(value, tf.random.Generator):
            state = self.expression(value.state, f"{hint}_state")
            made = f"tf.random.Generator(state={state}, alg={value.algorithm})"
            return self._assign(value, hint, made)
        if (body := private.custom_gradient_body(value)) is not None:
            return self._define(value, body, "tf.custom_gradient")
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            jit = private.is_jit_compiled(value)
            return self._define(value, value.python_function, f"tf.function(jit_compile={jit})")
        return None

    def _fields(self, instance: Any, name: str) -> dict[str, Any]:
        own = {k: v for k, v in vars(instance).items() if not k.startswith(("_self_", "_tf_"))}
        if not isinstance(instance, tf.Module):
            return own
        self._lines.append(f"tf.Module.__init__({name})")
        return {k: v for k, v in own.items() if k not in vars(tf.Module())}
