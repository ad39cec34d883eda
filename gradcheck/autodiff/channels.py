"""Lets an opened function run its channels-first ops, for which a CPU has kernels only under XLA.

Keras compiles each such convolution, so without this no channels-first model could be recorded.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff.nests import is_variable
from gradcheck.autodiff.private import KernelError, around_ops

# How many tensors each takes. The first has the channels.
_WINDOWED = {"Conv2D": 2, "Conv3D": 2, "DepthwiseConv2dNative": 2}
_WINDOWED |= dict.fromkeys(["MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"], 1)
_CHANNELS_LAST = {"NCHW": "NHWC", "NCDHW": "NDHWC"}
_FOR_EACH_AXIS = ("strides", "dilations", "ksize", "explicit_paddings")


def channels_last_if_needed() -> AbstractContextManager[None]:
    return around_ops(_run)


def _run(run: Any, context: Any, op_type: str, name: Any, *arguments: Any) -> Any:
    if (count := _WINDOWED.get(op_type)) is None:
        return run(context, op_type, name, *arguments)
    # Handed a Keras variable, TensorFlow would take a slower path that does not lead through here.
    tensors = [tf.convert_to_tensor(t) if is_variable(t) else t for t in arguments[:count]]
    attrs = dict(zip(arguments[count::2], arguments[count + 1 :: 2], strict=True))
    try:
        return run(context, op_type, name, *tensors, *arguments[count:])
    except KernelError:
        if (layout := tf.compat.as_str(attrs["data_format"] or "")) not in _CHANNELS_LAST:
            raise
    order = [0, *range(2, len(layout)), 1]
    for key in (key for key in _FOR_EACH_AXIS if attrs.get(key)):
        attrs[key] = np.reshape(attrs[key], (len(layout), -1))[order].ravel().tolist()
    attrs["data_format"] = _CHANNELS_LAST[layout]
    tensors[0] = tf.transpose(tensors[0], order)
    found = run(context, op_type, name, *tensors, *(x for pair in attrs.items() for x in pair))
    return tf.transpose(found, np.argsort(order))
