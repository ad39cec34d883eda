"""Runs a twin's forward pass at moved points, which is all that finite differences need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, chunks
from gradcheck.numerics.vectors import Vector
from gradcheck.program.kernels import Stack
from gradcheck.program.program import Op, Tensor
from gradcheck.twin.opaque import difference_opaque_op
from gradcheck.twin.primals import Primals
from gradcheck.twin.transients import is_a_view

Moved = Sequence[Tensor]  # one value of the program, at each of several step sizes
OnTangent = Callable[[int, Array, float], None]  # takes a value, its tangent and the step size


def _is_moved(value: Any) -> bool:
    return isinstance(value, list | Stack)


def _moved(base: Array, change: Array, step_sizes: Sequence[float]) -> Array:
    """`base + h * change` in float64, for each step size h. `change` may have a row for each."""
    moved = np.empty((len(step_sizes), base.size), "c16" if base.dtype.kind == "c" else "f8")
    flat, changes, factors = (
        base.ravel(),
        change.reshape(-1, base.size),
        np.array(step_sizes)[:, None],
    )
    for span in chunks(base.size):
        np.multiply(changes[:, span], factors, out=moved[:, span])
        moved[:, span] += flat[span]
    return moved.reshape(-1, *base.shape)


class PerturbedRun:
    """A twin as a `Function`: how its outputs change when its inputs move.

    All step sizes go through the program together, so that a small op can run once for all of them.
    A value that the move does not reach is taken from the primals, and is not computed again.
    """

    eps = EPS64

    def __init__(self, primals: Primals) -> None:
        self.primals, self._plan = primals, primals.plan
        plan, self._wide = self._plan, self._plan.wide
        self._kernels, self._program = self._wide.kernels, self._wide.program
        self.largest_rounding, self.costly = plan.largest_rounding, plan.costly
        self.has_inner_differences = plan.has_opaque_ops
        self.magnitudes = plan.outputs.magnitudes(primals.y)
        self._outputs = list(zip(plan.outputs.blocks, self._program.outputs, strict=True))
        for block, value in self._outputs:
            if value not in self._program.varying:  # a constant output has no rounding
                self.magnitudes[block.span] = 0

    def changes(self, tangent: Vector, step_sizes: Sequence[float]) -> Array:
        rows = np.zeros((len(step_sizes), self.magnitudes.size))
        batch = 2 * max(limits.LARGEST_KEPT // self._plan.largest, 1)  # even, to keep +h with -h
        for start in range(0, len(step_sizes), batch):
            span = slice(start, start + batch)
            self._fill(rows[span], tangent.rows(span), step_sizes[span])
        rows[:, self._plan.masked] = 0
        return rows

    def inner_tangents(self, tangent: Vector, step_size: float, report: OnTangent) -> None:
        """Reports the tangent of each float value that moves, by a central difference.

        Views are left out, as a view of a tangent costs nothing.
        """
        self._run(tangent, [step_size, -step_size], report)

    def _fill(self, rows: Array, tangent: Vector, step_sizes: Sequence[float]) -> None:
        """If the batch leaves the domain, each step size is run alone to see which ones do."""
        try:
            self._write(rows, tangent, step_sizes)
        except self._kernels.outside_domain():
            if len(step_sizes) == 1:
                rows[...] = np.nan
                return
            rows[...] = 0
            for k, step_size in enumerate(step_sizes):
                self._fill(rows[k : k + 1], tangent.rows(k), [step_size])

    def _write(self, rows: Array, tangent: Vector, step_sizes: Sequence[float]) -> None:
        found, y = self._run(tangent, step_sizes), self.primals.y
        for block, value in self._outputs:
            if isinstance(moved := found[value], Stack):
                table = np.ascontiguousarray(moved.array).reshape(len(rows), -1).view(np.float64)
                rows[:, block.span] = table - y[block.span]
            elif _is_moved(moved):
                for row, tensor in zip(rows, moved, strict=False):
                    flat = np.ravel(self._kernels.numbers(tensor)).view(np.float64)
                    row[block.span] = flat - y[block.span] if flat.size == block.size else np.nan

    def _run(
        self, tangent: Vector, step_sizes: Sequence[float], report: OnTangent | None = None
    ) -> dict[int, Any]:
        """The outputs. Each is `Moved`, or else a tensor that the move does not reach."""
        counting.count_runs(len(step_sizes))

        def given(value: int) -> Any:
            if (change := self._plan.part_for(value, tangent)) is None:
                return self.primals.value(value)
            return Stack(_moved(self.primals.leaf(value), change, step_sizes), self._kernels.tensor)

        def apply(op: Op, inputs: list[Any]) -> Sequence[Any]:
            if not any(map(_is_moved, inputs)):
                return self.primals.outputs_of(op, inputs)
            found = self._run_op(op, inputs, len(step_sizes))
            if report is None or is_a_view(self._wide, op):
                return found
            for value, each in zip(op.outputs, found, strict=True):
                if self._program.values[value].eps:
                    up, down = map(self._kernels.numbers, (each[0], each[1]))
                    if up.shape == down.shape:
                        report(value, np.asarray(up - down) / (2 * step_sizes[0]), step_sizes[0])
            return found

        return self._plan.forward_along(tangent).run(given, apply)

    def _run_op(self, op: Op, inputs: list[Any], count: int) -> Sequence[Moved]:
        """One op at `count` points."""
        moved = [each if _is_moved(each) else None for each in inputs]
        if op in self._wide.opaque:
            primals = list(map(self.primals.value, op.inputs + op.outputs))
            if not self._program.floats(op.outputs):  # it only chooses, and keeps to its choice
                return [[tensor] * count for tensor in primals[len(inputs) :]]
            pairs = ([m and m[k : k + 2] for m in moved] for k in range(0, count, 2))
            rows = [difference_opaque_op(self._wide, op, primals, pair) for pair in pairs]
            return [list(itertools.chain(*each))[:count] for each in zip(*rows, strict=True)]
        run = self._wide.prepared(op, self._wide.width)
        if count > 2 and self._plan.keeps_all:
            primals = list(map(self.primals.value, op.inputs + op.outputs))
            if (stack := self._kernels.run_stacked(op, run, moved, primals)) is not None:
                return [stack]
        columns = [each if _is_moved(each) else [each] * count for each in inputs]
        rows = [run(*given) for given in zip(*columns, strict=True)]
        return list(map(list, zip(*rows, strict=True)))
