"""Ops that round on purpose, judged against the straight-through rule that they document."""

from typing import Any

import tensorflow as tf

from gradcheck import array
from gradcheck.audit.declare import SINGLE, VECTOR, like, register_op

raw = tf.raw_ops

quantization = tf.quantization
INSIDE = array("n", low=-0.9, high=0.9)


def identity(x: Any) -> Any:
    return tf.identity(x)


def clipped(x: Any) -> Any:
    """The identity from -1 to 2, both included, and constant outside."""
    return tf.where((x >= -1) & (x <= 2), x, tf.stop_gradient(x))


def bounds(x: Any, value: float) -> Any:
    return tf.fill(tf.shape(x), value)


STRAIGHT: dict[str, Any] = {"reference": identity, "compare_values": False}
CLIPPED: dict[str, Any] = {"reference": clipped, "compare_values": False, "dtypes": SINGLE}
register_op("fake_quant_args", lambda x: quantization.fake_quant_with_min_max_args(x, -1, 2), VECTOR, **CLIPPED)
register_op("fake_quant_vars", lambda x: quantization.fake_quant_with_min_max_vars(x, -1, 2), VECTOR, **CLIPPED)
register_op(
    "fake_quant_per_channel",
    lambda x: quantization.fake_quant_with_min_max_vars_per_channel(x, bounds(x, -1.0), bounds(x, 2.0)),
    VECTOR,
    **CLIPPED,
)
register_op("quantize_v2", lambda x: raw.QuantizeAndDequantizeV2(input=x, input_min=-1, input_max=1), INSIDE, **STRAIGHT)
register_op(
    "quantize_v3", lambda x: raw.QuantizeAndDequantizeV3(input=x, input_min=-1, input_max=1, num_bits=8), INSIDE, **STRAIGHT
)
register_op("quantize_v4", lambda x: quantization.quantize_and_dequantize_v2(x, -1, 1, range_given=True), INSIDE, **STRAIGHT)
register_op(
    "QuantizeAndDequantizeV4Grad",
    lambda dy: raw.QuantizeAndDequantizeV4Grad(gradients=dy, input=like([0.5, 3, -0.5], dy), input_min=-1, input_max=1)[0],
    array(3),
)
