"""Runs one op of a replay at many steps in one call, since a launch costs more than a small op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from gradcheck.autodiff import op_kinds
from gradcheck.autodiff.nests import is_differentiable, to_numpy
from gradcheck.autodiff.private import eager_tensor
from gradcheck.autodiff.trace import Step
from gradcheck.numerics.layout import Array, widen

Moved = Sequence[Any]  # one tensor's values, at each of the steps that are being taken

# A kernel takes another path, which rounds otherwise, for what is left after its last full vector.
_VECTOR = 8


class Stack(Sequence[Any]):
    """`Moved` values along the first axis of one array. They become tensors only on demand."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @cached_property
    def _tensors(self) -> list[Any]:
        return [eager_tensor(values) for values in self.array]

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self._tensors[index]


def _as_array(moved: Moved, like: Any) -> Array | None:
    """None unless each step left numbers in the shape of the recorded tensor."""
    if isinstance(moved, Stack):
        return moved.array
    if like.dtype in (tf.variant, tf.resource, tf.string):
        return None
    arrays, shape = list(map(to_numpy, moved)), tuple(like.shape)
    return np.array(arrays) if all(array.shape == shape for array in arrays) else None


def run_stacked(
    step: Step,
    run: Callable[..., list[Any]],
    given: Sequence[Moved | None],
    recorded: Callable[[int], Any],
) -> Stack | None:
    """The pinned output at every step, or None if the op must be run once for each.

    `given` has None for the inputs that stay, and `recorded` gives an input in float64.
    """
    if not step.repeatable or step.name not in op_kinds.STACKABLE:
        return None
    arrays = {k: _as_array(moved, step.inputs[k]) for k, moved in enumerate(given) if moved}
    moving = {k: array for k, array in arrays.items() if array is not None}
    entrywise = step.name in op_kinds.ENTRYWISE
    if len(moving) < len(arrays) or not (entrywise or list(moving) == [0]):
        return None
    count, output = len(next(iter(moving.values()))), to_numpy(step.outputs[0])
    if step.name in op_kinds.RESHAPES:
        return Stack(moving[0].reshape(count, *output.shape))

    def padded(position: int) -> Any:
        """The rows after the steps hold the recorded input."""
        here = to_numpy(recorded(position))
        shape = output.shape if entrywise else here.shape
        rows = np.empty((count + _VECTOR - count % _VECTOR, *shape), here.dtype)
        rows[...] = here
        if position in moving:
            leading = (1,) * (len(shape) - here.ndim)
            rows[:count] = moving[position].reshape(count, *leading, *here.shape)
        return eager_tensor(rows)

    if entrywise:
        inputs = list(map(padded, range(len(given))))
    else:
        axes = (to_numpy(tensor) for tensor in step.inputs[1:])
        inputs = [padded(0), *(eager_tensor(axis + (axis >= 0)) for axis in axes)]
    try:
        found = to_numpy(run(*inputs)[0])
    except tf.errors.OpError:  # the run for each step says which one it was, and why
        return None
    if not is_differentiable(output.dtype):
        return Stack(found[:count])
    # The pin is taken from this very call, so an entry that did not move stays exactly as it was.
    pin = widen(output) - found[count]
    return Stack(found[:count] + pin) if np.isfinite(pin).all() else None
