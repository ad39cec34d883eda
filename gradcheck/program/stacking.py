"""Runs a small op at many points in one call, by stacking the points along one more axis.

A small op costs little but its launch, so this makes a whole sweep about as fast as one run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradcheck.numerics.layout import Array, is_inexact
from gradcheck.program.kernels import Stack
from gradcheck.program.program import Tensor

# A SIMD kernel rounds its last few entries another way, so the points are padded to whole vectors.
_VECTOR = 16


def stacked(
    moved: Sequence[Tensor], like: Array, numbers: Callable[[Tensor], Array]
) -> Array | None:
    """The points as one array. None unless each has the shape of `like`."""
    if isinstance(moved, Stack):
        return moved.array
    arrays = list(map(numbers, moved))
    return np.array(arrays) if all(array.shape == like.shape for array in arrays) else None


def padded(here: Array, points: Array | None, count: int, shape: tuple[int, ...]) -> Array:
    """The points, followed by some rows that hold the unmoved input `here`."""
    rows = np.empty((count + _VECTOR - count % _VECTOR, *shape), here.dtype)
    rows[...] = here
    if points is not None:
        rows[:count] = points.reshape(count, *(1,) * (len(shape) - here.ndim), *here.shape)
    return rows


def rebased(found: Array, output: Array, count: int) -> Array | None:
    """Corrects the results by how far the unmoved rows of this call differ from `output`.

    The stacked call may round otherwise, and an entry that did not move must show no change.
    """
    if not is_inexact(output):
        return found[:count]
    offset = np.where(output == found[count], 0, output - found[count])
    return found[:count] + offset if np.isfinite(offset).all() else None


def entry_by_entry(
    run: Callable[..., Array],
    moved: Sequence[Sequence[Tensor] | None],
    still: Sequence[Array],
    numbers: Callable[[Tensor], Array],
) -> Array | None:
    """Stacks an elementwise op. `still` has its unmoved inputs and then its output."""
    *inputs, output = still
    points = {k: stacked(each, inputs[k], numbers) for k, each in enumerate(moved) if each}
    if any(array is None for array in points.values()):
        return None
    count = len(next(filter(None, moved)))
    rows = (padded(here, points.get(k), count, output.shape) for k, here in enumerate(inputs))
    return rebased(run(*rows), output, count)
