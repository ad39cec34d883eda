"""Replays a step that has no float64 arithmetic: a C++ op, a graph, or NumPy in a custom rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck.autodiff.failures import OUTSIDE_DOMAIN
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import eager_tensor
from gradcheck.autodiff.trace import Step
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Effort, Scales, signed_weights
from gradcheck.numerics.layout import Array, Layout, norm, peak, widen
from gradcheck.numerics.oracles import Differences
from gradcheck.numerics.problem import RealFunction


def _layout(tensors: Sequence[Any]) -> tuple[Layout, Array]:
    layout = Layout(("", t.shape, t.dtype.as_numpy_dtype) for t in tensors)
    return layout, layout.pack([to_numpy(tensor) for tensor in tensors])


def magnified(step: Step, pairs: Sequence[Any], rng: np.random.Generator) -> list[list[Any]]:
    """The outputs in float64 at a step and at its mirror image, both too small for it to see.

    `pairs` has those two values of each input, or None. The change is magnified until the step's
    own type resolves it, and the result is scaled down. Its error bound is added to both sides
    alike, where the caller's differences read it as noise.
    """
    at = [k for k, pair in enumerate(pairs) if pair and is_differentiable(pair[0].dtype)]
    results = [k for k, tensor in enumerate(step.outputs) if is_differentiable(tensor.dtype)]
    inputs, x = _layout([step.inputs[k] for k in at])
    outputs, y = _layout([step.outputs[k] for k in results])

    def evaluate(point: Array) -> Array:
        given = dict(zip(at, map(eager_tensor, inputs.unpack(point)), strict=True))
        try:
            found = (step.body or step.run)(
                *(given.get(k, tensor) for k, tensor in enumerate(step.inputs))
            )
            return outputs.pack(
                [to_numpy(found[k]).reshape(step.outputs[k].shape) for k in results]
            )
        except OUTSIDE_DOMAIN:
            return np.full_like(y, np.nan)

    function = RealFunction(evaluate, x, y, outputs, max(inputs.eps, outputs.eps))
    oracle = Differences(function, Scales(inputs, x), rng)
    up, down = (_flat([pairs[k][side] for k in at]) - x for side in (0, -1))
    paired = bool(at) and len(pairs[at[0]]) > 1
    odd, bound = _response(oracle, (up - down) / 2 if paired else up)
    even = bound * signed_weights(rng, y.size)
    if paired and not peak(up + down) <= limits.allowance(function.eps) * peak(up):
        even = even + _response(oracle, (up + down) / 2)[0]  # a kink further up
    found = [[tensor, tensor] for tensor in step.outputs]
    for k, block in zip(results, outputs.blocks, strict=True):
        recorded = widen(to_numpy(step.outputs[k]))
        shifts = ((even + sign * odd)[block.span].view(recorded.dtype) for sign in (1, -1))
        found[k] = [eager_tensor(recorded + shift.reshape(block.shape)) for shift in shifts]
    return found


def _flat(tensors: Sequence[Any]) -> Array:
    return np.concatenate([np.zeros(0), *(np.ravel(to_numpy(t)).view(float) for t in tensors)])


def _response(oracle: Differences, change: Array) -> tuple[Array, Array]:
    """How far the outputs move with a tiny change of the inputs, and how far off that may be."""
    scales, eps, outputs = oracle.scales, oracle.function.eps, oracle.level.size
    size = peak(change / scales.units)
    if not size or not outputs or not np.isfinite(change).all():
        return np.full(outputs, 0 * change.sum()), np.zeros(outputs)
    direction = scales.along((block, change[block.span] / size, 1.0) for block in scales.of)
    steps = direction.at(limits.LONG_STEPS, eps) + direction.steps(Effort.QUICK, eps)
    slope = oracle.at_steps(direction, steps)
    if not norm(slope.bound) <= limits.allowance(eps) * norm(slope.value):
        slope = oracle.slopes(direction, Effort.SPARSE)
    return size * slope.value.astype(float), size * slope.bound.astype(float)
