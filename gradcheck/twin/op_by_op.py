"""Differences a twin one op at a time, each at a step size of its own.

Sometimes no one step size suits a whole function. Where activations vanish, or an output has
saturated, a move that is small enough for the first ops is lost in the rounding of the last. So
here each op gets the change of its inputs, magnifies it until float64 resolves the response, and
scales that down again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, peak
from gradcheck.numerics.vectors import Vector
from gradcheck.program.kernels import Stack
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.perturbed import OnTangent, PerturbedRun
from gradcheck.twin.primals import Primals
from gradcheck.twin.transients import is_a_view

Changes = dict[int, Array]  # by the position of an input or output, with a row for each step size


class OpByOpRun(PerturbedRun):
    """A perturbed run that carries each value's change apart from the value itself.

    That hides the rounding of the values. So each op adds its own rounding to the changes at +h
    and -h alike, where finite differences read it as noise.
    """

    def __init__(self, primals: Primals) -> None:
        super().__init__(primals)
        self.magnitudes, self.has_inner_differences = np.zeros_like(self.magnitudes), True
        self._rng = np.random.default_rng(0)

    def _write(self, rows: Array, tangent: Vector, step_sizes: Sequence[float]) -> None:
        for k in range(0, len(step_sizes), 2):
            found = self._run(tangent.rows(k), step_sizes[k : k + 2])
            for block, value in self._outputs:
                if (change := found[value][1]) is not None:
                    rows[k : k + 2, block.span] = change.reshape(len(change), -1).view(np.float64)

    def _run(
        self, tangent: Vector, step_sizes: Sequence[float], report: OnTangent | None = None
    ) -> dict[int, Any]:
        """The outputs. Each is a pair: its primal value, and its change or None."""
        counting.count_runs(len(step_sizes))
        step_size = step_sizes[0]

        def given(value: int) -> tuple[Tensor, Array | None]:
            change = self._plan.part_for(value, tangent)
            changes = None if change is None else np.multiply.outer(np.array(step_sizes), change)
            return self.primals.value(value), changes

        def apply(op: Op, pairs: list[Any]) -> list[tuple[Tensor, Array | None]]:
            inputs = [tensor for tensor, _ in pairs]
            outputs = self.primals.outputs_of(op, inputs)
            changes = {j: change for j, (_, change) in enumerate(pairs) if change is not None}
            if changes and any(self._program.values[k].dtype is None for k in op.outputs):
                raise ArithmeticError("a list cannot carry a change")
            found, gain = self._response(op, inputs, outputs, changes, abs(step_size))
            if report and not is_a_view(self._wide, op):
                for j, change in found.items():
                    slope = np.asarray(change[0] - change[1]) / (2 * step_size)
                    report(op.outputs[j], slope, gain * step_size)
            return [(tensor, found.get(j)) for j, tensor in enumerate(outputs)]

        return self._plan.forward_along(tangent).run(given, apply)

    def _response(
        self,
        op: Op,
        inputs: list[Tensor],
        outputs: Sequence[Tensor],
        changes: Changes,
        step_size: float,
    ) -> tuple[Changes, float]:
        """The changes of an op's outputs, and the factor by which they were magnified."""
        numbers, values = self._kernels.numbers, self._program.values
        bases = {j: numbers(y) for j, y in enumerate(outputs) if values[op.outputs[j]].eps}
        relative = (
            peak(change) / (peak(numbers(inputs[j])) or peak(change) / step_size or 1)
            for j, change in changes.items()
        )
        if not (size := max(relative, default=0.0)) or not bases:
            return {}, 1.0

        def differences(gain: float) -> Changes:
            moved, count = list(inputs), len(next(iter(changes.values())))
            for j, change in changes.items():
                moved[j] = Stack(numbers(inputs[j]) + gain * change, self._kernels.tensor)
            found = self._run_op(op, moved, count)
            return {
                j: np.array([numbers(found[j][k]) - y for k in range(count)])
                for j, y in bases.items()
            }

        # First the inputs are made to move by the step size, relative to their own size. Then the
        # same is tried for the outputs, unless the op rounds nothing.
        found = differences(gain := step_size / size)
        if not op.has(Trait.EXACT):
            for _ in range(limits.MAGNIFICATIONS):
                shown = max(
                    peak(found[j]) / (peak(y) or 1.0) if y.any() else step_size
                    for j, y in bases.items()
                )
                if shown >= step_size * limits.SMALLEST_RESPONSE:
                    break
                further = differences(more := gain * step_size / max(shown, EPS64))
                if not all(map(_is_straight, further.values())):
                    break
                found, gain = further, more
        # An exact op adds its rounding too. All its inputs share one gain, so the fainter changes
        # are lost when they are added to the values.
        for j, base in bases.items():
            ulps = EPS64 * np.nan_to_num(base, posinf=0, neginf=0)
            noise = ulps * (self._rng.random(base.shape) - 0.5)
            found[j] = np.where(np.isinf(base), 0, found[j]) + noise
        return {j: change / gain for j, change in found.items()}, gain


def _is_straight(change: Array) -> bool:
    """Whether the changes at +h and -h cancel, so that the op does not bend over this step size."""
    return peak(change.sum(axis=0)) <= limits.LARGEST_BEND * peak(change)
