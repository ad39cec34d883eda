"""Lays the points at which a small op is to run along one more axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradcheck.numerics.layout import Array, is_inexact
from gradcheck.program.kernels import Stack
from gradcheck.program.program import Tensor

# A kernel takes another path, which rounds otherwise, for what is left after its last full vector.
_VECTOR = 16


def stacked(
    moved: Sequence[Tensor], like: Array, numbers: Callable[[Tensor], Array]
) -> Array | None:
    """None unless each point left numbers in the shape of `like`."""
    if isinstance(moved, Stack):
        return moved.array
    arrays = list(map(numbers, moved))
    return np.array(arrays) if all(array.shape == like.shape for array in arrays) else None


def padded(here: Array, points: Array | None, count: int, shape: tuple[int, ...]) -> Array:
    """The rows after the points hold the input where it stands."""
    rows = np.empty((count + _VECTOR - count % _VECTOR, *shape), here.dtype)
    rows[...] = here
    if points is not None:
        rows[:count] = points.reshape(count, *(1,) * (len(shape) - here.ndim), *here.shape)
    return rows


def rebased(found: Array, output: Array, count: int) -> Array | None:
    """Taken from this very call, so that an entry which did not move stays exactly as it was."""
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
    """For an op each of whose entries follows from the same entry of each input.

    `still` has its inputs and then its output.
    """
    *inputs, output = still
    points = {k: stacked(each, inputs[k], numbers) for k, each in enumerate(moved) if each}
    if any(array is None for array in points.values()):
        return None
    count = len(next(filter(None, moved)))
    rows = (padded(here, points.get(k), count, output.shape) for k, here in enumerate(inputs))
    return rebased(run(*rows), output, count)
