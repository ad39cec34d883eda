"""Jacobians of a tensor in a TensorFlow 1 graph, through the default session."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.errors import UsageError
from gradcheck.numerics.layout import Array, Layout
from gradcheck.settings import DTYPES


def default_session() -> Any:
    if (session := tf.compat.v1.get_default_session()) is None:
        raise UsageError(
            "there is no default session: call this inside `with tf.compat.v1.Session():`, "
            "or use gradcheck.compute_gradient on a function"
        )
    return session


def _layout(name: str, tensor: Any, shape: Any) -> Layout:
    if not tf.is_tensor(tensor) or tensor.dtype.base_dtype.name not in DTYPES:
        raise UsageError(f"{name} is no float or complex tensor: pass one from the graph")
    sizes = [int(n) for n in np.ravel(list(shape) if isinstance(shape, tf.TensorShape) else shape)]
    if not tensor.shape.is_compatible_with(sizes):
        raise UsageError(
            f"{name}_shape is {sizes}, and {name} has shape {tensor.shape}: match them"
        )
    return Layout([(name, sizes, tensor.dtype.base_dtype.as_numpy_dtype)])


def jacobians(
    x: Any, x_shape: Any, y: Any, y_shape: Any, value: Any, delta: float, feeds: Mapping[Any, Any]
) -> tuple[Array, Array]:
    """Autodiff's and the numerical one, with a row for each input place."""
    inputs, outputs, session = _layout("x", x, x_shape), _layout("y", y, y_shape), default_session()
    (source,), (target,) = inputs.blocks, outputs.blocks
    if value is None:
        value = inputs.unpack(np.random.default_rng(0).random(inputs.size))[0]
    if np.shape(value) != source.shape:
        raise UsageError(f"x_init_value has shape {np.shape(value)}: it must be {source.shape}")
    point = inputs.pack([np.array(value, source.dtype)])
    with x.graph.as_default():
        cotangent = tf.compat.v1.placeholder(y.dtype.base_dtype, target.shape)
        (gradient,) = tf.gradients(y, x, cotangent)
        gradient = tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)

    def run(fetch: Any, at: Array, layout: Layout, more: Mapping[Any, Any]) -> Array:
        found = np.asarray(session.run(fetch, {**feeds, x: inputs.unpack(at)[0], **more}))
        (block,) = layout.blocks
        if (found.size, found.dtype) != (block.size // block.width, block.dtype):
            what = "y" if fetch is y else "the gradient"
            raise ValueError(
                f"{what} has shape {found.shape} and dtype {found.dtype}, "
                f"not {block.shape} and {block.dtype}"
            )
        return layout.pack([found]).astype(np.float64)

    analytic, numeric = np.zeros((2, inputs.size, outputs.size))
    for column, row in enumerate(np.eye(max(outputs.size, 1), outputs.size)):
        vjp = run(gradient, point, inputs, {cotangent: outputs.unpack(row)[0]})
        if not outputs.size and vjp.any():
            raise ValueError("y is empty, and yet its gradient is not zero")
        analytic[:, column : column + 1] = vjp[:, None]
    for entry in range(inputs.size):
        step_size = inputs.one_hot(entry, delta)
        up, down = inputs.rounded(point + step_size), inputs.rounded(point - step_size)
        if not (taken := float(up[entry]) - float(down[entry])):
            raise UsageError(f"delta={delta!r} is lost when x rounds to {source.dtype}: enlarge it")
        numeric[entry] = (run(y, up, outputs, {}) - run(y, down, outputs, {})) / taken
    wide = np.float32 if source.dtype.name == "bfloat16" else source.real_dtype
    return analytic.astype(source.real_dtype), numeric.astype(wide)
