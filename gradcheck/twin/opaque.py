"""Differences an opaque op: one with no float64 arithmetic, such as a C++ kernel or NumPy code.

The twin moves its inputs by far too little for such an op to see. So the op's own slope along that
move is measured, with step sizes that suit its type, and is then scaled down to the move.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradcheck import clock
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Effort
from gradcheck.numerics.function import RealFunction
from gradcheck.numerics.layout import Array, Layout, norm, peak, widen
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.slopes import Differences
from gradcheck.numerics.vectors import Vector
from gradcheck.program.program import Op, Tensor
from gradcheck.twin.wide_program import WideProgram


def difference_opaque_op(
    wide: WideProgram, op: Op, primals: Sequence[Tensor], moved: Sequence[Sequence[Tensor] | None]
) -> list[list[Tensor]]:
    """The op's outputs in float64, at the twin's step sizes +h and -h.

    `primals` has its inputs and then its outputs. `moved` has each input at +h and -h, or None. The
    error bound of the slope is added to both sides alike, where differences read it as noise.
    """
    kernels, values, width = wide.kernels, wide.program.values, wide.opaque[op]
    given, results = wide.narrowed(op, primals[: len(moved)], width), primals[len(moved) :]
    pairs = {j: pair for j, pair in enumerate(moved) if pair and values[op.inputs[j]].eps}
    floats = [j for j, k in enumerate(op.outputs) if values[k].eps]
    x = _as_vector([kernels.numbers(given[j]) for j in pairs])
    made = _as_vector(
        [kernels.numbers(wide.cast(results[j], op.outputs[j], width)) for j in floats]
    )
    inputs, outputs, y = x.layout, made.layout, made.joined()

    def evaluate(move: Vector) -> Array:
        clock.tick()
        point = (block.shaped(x[block] + move[block]) for block in inputs.blocks)
        there = dict(zip(pairs, map(kernels.tensor, point), strict=True))
        try:
            found = wide.prepared(op, width)(*(there.get(j, t) for j, t in enumerate(given)))
            parts = zip(floats, outputs.blocks, strict=True)
            return outputs.pack([kernels.numbers(found[j]).reshape(b.shape) for j, b in parts])
        except kernels.outside_domain():
            return np.full_like(y, np.nan)

    def flat(tensors: Sequence[Tensor]) -> Array:
        parts = (np.ravel(kernels.numbers(tensor)).view(float) for tensor in tensors)
        return np.concatenate([np.zeros(0), *parts])

    rng, here = np.random.default_rng(0), flat([primals[j] for j in pairs])
    inner = wide.inner_eps.get(op, 0.0)
    function = RealFunction(evaluate, y, outputs, max(inputs.eps, outputs.eps, inner))
    numeric = Differences(function, Scales(x), rng)
    up, down = (flat([pair[side] for pair in pairs.values()]) - here for side in (0, -1))
    paired = any(len(pair) > 1 for pair in pairs.values())
    odd, bound = _response(numeric, (up - down) / 2 if paired else up)
    even = bound * signed_weights(rng, y.size)
    if paired and not peak(up + down) <= limits.allowance(function.eps) * peak(up):
        even = even + _response(numeric, (up + down) / 2)[0]  # an earlier op lies on a kink
    found = [[tensor, tensor] for tensor in results]
    for j, block in zip(floats, outputs.blocks, strict=True):
        base = widen(kernels.numbers(results[j]))
        shifts = ((even + sign * odd)[block.span].view(base.dtype) for sign in (1, -1))
        found[j] = [kernels.tensor(base + shift.reshape(block.shape)) for shift in shifts]
    return found


def _as_vector(arrays: Sequence[Array]) -> Vector:
    return Vector.of_arrays(Layout(("", array.shape, array.dtype) for array in arrays), arrays)


def _response(numeric: Differences, change: Array) -> tuple[Array, Array]:
    """How far the outputs move with a tiny change of the inputs, and how far off that may be."""
    scales, eps, outputs = numeric.scales, numeric.function.eps, numeric.magnitudes.size
    move = Vector.split(scales.layout, change)
    size = move.map(lambda block, part: part / scales.units(block)).peak
    if not size or not outputs or not np.isfinite(change).all():
        return np.full(outputs, 0 * change.sum()), np.zeros(outputs)
    direction = scales.along(move.map(lambda _, part: part / size))
    step_sizes = direction.at(limits.LONG_EXPONENTS, eps) + direction.step_sizes(Effort.QUICK, eps)
    slope = numeric.at_step_sizes(direction, step_sizes)
    if not norm(slope.bound) <= limits.allowance(eps) * norm(slope.value):
        slope = numeric.slopes(direction, Effort.SPARSE)
    return size * slope.value.astype(float), size * slope.bound.astype(float)
