"""Replays a step that has no float64 arithmetic: a C++ op, a graph, or NumPy in a custom rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff.failures import OUTSIDE_DOMAIN
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.trace import Step
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Effort, Scales, signed_weights
from gradcheck.numerics.layout import Array, Layout, norm, peak, widen
from gradcheck.numerics.oracles import Differences
from gradcheck.numerics.problem import RealFunction


def _layout(tensors: Sequence[Any]) -> tuple[Layout, Array]:
    layout = Layout(("", t.shape, t.dtype.as_numpy_dtype) for t in tensors)
    return layout, layout.pack([to_numpy(tensor) for tensor in tensors])


def magnified(step: Step, moved: Sequence[Any], rng: np.random.Generator) -> list[Any]:
    """The outputs in float64, for inputs that have `moved` (or None) by less than it can see.

    The change is magnified until the step's own type resolves it, and the result scaled down.
    That result's error bound is added with random signs, so the replay is as noisy as it is.
    """
    at = [k for k, m in enumerate(moved) if m is not None and is_differentiable(m.dtype)]
    results = [k for k, tensor in enumerate(step.outputs) if is_differentiable(tensor.dtype)]
    inputs, x = _layout([step.inputs[k] for k in at])
    outputs, y = _layout([step.outputs[k] for k in results])

    def evaluate(point: Array) -> Array:
        given = dict(zip(at, map(tf.constant, inputs.unpack(point)), strict=True))
        try:
            found = step.run(*(given.get(k, tensor) for k, tensor in enumerate(step.inputs)))
            return outputs.pack(
                [to_numpy(found[k]).reshape(step.outputs[k].shape) for k in results]
            )
        except OUTSIDE_DOMAIN:
            return np.full_like(y, np.nan)

    changes = [
        np.ravel(to_numpy(moved[k]) - widen(to_numpy(step.inputs[k]))).view(float) for k in at
    ]
    scales, shift = Scales(inputs, x), np.zeros(y.size)
    size = max(
        (peak(c / s.units()) for c, s in zip(changes, scales.of.values(), strict=True)), default=0.0
    )
    if not all(np.isfinite(change).all() for change in changes):
        shift[:] = np.nan
    elif size and y.size:
        oracle = Differences(
            RealFunction(evaluate, x, y, max(inputs.eps, outputs.eps)), scales, rng
        )
        direction = scales.along(
            (b, c / size, 1.0) for b, c in zip(inputs.blocks, changes, strict=True)
        )
        slope = oracle.at_steps(direction, direction.at(limits.SEALED_STEPS, oracle.function.eps))
        if not norm(slope.bound) <= limits.ALLOWANCE_32 * norm(slope.value):
            slope = oracle.slopes(direction, Effort.SPARSE)
        shift = size * (slope.value + slope.bound.astype(float) * signed_weights(rng, y.size))
    found = list(step.outputs)
    for k, block in zip(results, outputs.blocks, strict=True):
        recorded = widen(to_numpy(step.outputs[k]))
        found[k] = tf.constant(
            recorded + shift[block.span].view(recorded.dtype).reshape(block.shape)
        )
    return found
