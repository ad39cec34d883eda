"""Follows a value that is not finite back to where it arose."""

from __future__ import annotations

import numpy as np

from gradcheck.numerics.layout import Array, widen
from gradcheck.program.kernels import Kernels
from gradcheck.program.program import Op, Recording


def origin_of_non_finite(recording: Recording, kernels: Kernels) -> tuple[Op | None, int] | None:
    """The first op that makes an output so, with its result; or else the leaf or datum that was.

    An infinite constant, such as a mask, is no origin: the op that turns it into NaN is.
    """
    program = recording.program
    makers = {k: op for op in program.ops for k in op.outputs}

    def numbers(value: int) -> Array:
        floats = program.values[value].eps
        return widen(kernels.numbers(recording.tensors[value])) if floats else np.zeros(0)

    def worst(values: tuple[int, ...]) -> int | None:
        spoiled = [k for k in values if not np.isfinite(numbers(k)).all()]
        return max(spoiled, key=lambda k: bool(np.isnan(numbers(k)).any()), default=None)

    if (value := worst(program.outputs)) is None:
        return None
    trail = [value]
    while trail[-1] in makers and (earlier := worst(makers[trail[-1]].inputs)) is not None:
        trail.append(earlier)
    start = trail[-1]
    if start in makers:
        return makers[start], start
    if start in program.leaves or start in program.data or np.isnan(numbers(start)).any():
        return None, start
    made = [k for k in trail if k in makers]
    value = next(
        (k for k in reversed(made) if np.isnan(numbers(k)).any()), made[-1] if made else start
    )
    return makers.get(value), value
