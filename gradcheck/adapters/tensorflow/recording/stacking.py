"""Runs one op at many points in one call, since a launch costs more than a small op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.private import eager_tensor, numbers_of
from gradcheck.numerics.layout import Array
from gradcheck.program.kernels import Run, Stack
from gradcheck.program.program import Kind, Op
from gradcheck.program.stacking import entry_by_entry, padded, rebased, stacked


def run_stacked(
    op: Op, run: Run, moved: Sequence[Sequence[Any] | None], still: list[Any]
) -> Stack | None:
    if op.kind != Kind.OP or op.name not in op_kinds.STACKABLE:
        return None
    if any(tensor.dtype in (tf.variant, tf.resource, tf.string) for tensor in still):
        return None

    def on_arrays(*arrays: Array) -> Array:
        return numbers_of(run(*map(eager_tensor, arrays))[0])

    arrays = list(map(numbers_of, still))
    try:
        if op.name in op_kinds.ENTRYWISE:
            found = entry_by_entry(on_arrays, moved, arrays, numbers_of)
        else:
            found = _by_first_input(op, on_arrays, moved, arrays)
    except tf.errors.OpError:  # the run for each point says which one it was, and why
        return None
    return None if found is None else Stack(found, eager_tensor)


def _by_first_input(op: Op, run: Any, moved: Sequence[Any], still: list[Array]) -> Array | None:
    first, *axes, output = still
    if any(moved[1:]) or (points := stacked(moved[0], first, numbers_of)) is None:
        return None
    if op.name in op_kinds.RESHAPES:
        return points.reshape(len(points), *output.shape)
    rows = padded(first, points, len(points), first.shape)
    return rebased(run(rows, *(axis + (axis >= 0) for axis in axes)), output, len(points))
