"""Lets an opened function run its channels-first ops, for which a CPU has kernels only under XLA.

Keras compiles each such convolution, so without this no channels-first model could be recorded.
"""

from __future__ import annotations

import itertools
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
    # A Keras variable or a NumPy integer would send the op down a path that does not lead here.
    tensors = [tf.convert_to_tensor(t) if is_variable(t) else t for t in arguments[:count]]
    attrs = dict(zip(arguments[count::2], arguments[count + 1 :: 2], strict=True))
    by_axis = {key: np.ravel(attrs[key]) for key in _FOR_EACH_AXIS if attrs.get(key) is not None}

    def attempt(order: list[int] | None = None) -> Any:
        for key, values in by_axis.items():
            moved = values.reshape(len(order), -1)[order] if order and values.size else values
            attrs[key] = moved.ravel().tolist()
        return run(context, op_type, name, *tensors, *itertools.chain(*attrs.items()))

    try:
        return attempt()
    except KernelError:
        if (layout := tf.compat.as_str(attrs["data_format"] or "")) not in _CHANNELS_LAST:
            raise
    order = [0, *range(2, len(layout)), 1]
    attrs["data_format"] = _CHANNELS_LAST[layout]
    tensors[0] = tf.transpose(tensors[0], order)
    return tf.transpose(attempt(order), np.argsort(order))
