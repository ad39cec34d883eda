"""How a twin's outputs change as its inputs move."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradcheck import counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, peak
from gradcheck.program.kernels import Stack
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.opaque import magnified
from gradcheck.twin.primals import Primals

Moved = Sequence[Tensor]  # one value at each of the steps that are being taken
Seen = Callable[[int, Array, float], None]  # a value, its tangent, and the step size that gave it


def _is_moved(value: Any) -> bool:
    return isinstance(value, list | Stack)


class PerturbedRun:
    """All the steps of the program move together, by the step size that was asked for."""

    eps = EPS64

    def __init__(self, primals: Primals) -> None:
        self.primals, self._wide_program, plan = primals, primals.plan.wide, primals.plan
        self._kernels, self._program = self._wide_program.kernels, self._wide_program.program
        self.largest_rounding, self.costly = plan.largest_rounding, plan.costly
        self.has_inner_differences = plan.has_opaque_ops
        self.magnitudes = plan.outputs.magnitudes(primals.y)
        for block, value in zip(plan.outputs.blocks, self._program.outputs, strict=True):
            self.magnitudes[block.span] *= value in self._program.varying  # a constant is exact

    def changes(self, tangent: Array, step_sizes: Sequence[float]) -> Array:
        rows = np.zeros((len(step_sizes), self.magnitudes.size))
        batch = 2 * max(limits.LARGEST_KEPT // self.primals.plan.largest, 1)  # in mirrored pairs
        for start in range(0, len(step_sizes), batch):
            span = slice(start, start + batch)
            self._fill(rows[span], tangent[span] if tangent.ndim > 1 else tangent, step_sizes[span])
        rows[:, self.primals.plan.masked] = 0
        return rows

    def _fill(self, rows: Array, tangent: Array, step_sizes: Sequence[float]) -> None:
        try:
            self._write(rows, tangent, step_sizes)
        except self._kernels.outside_domain:  # at one step at least
            rows[...] = np.nan
            for k in range(len(step_sizes)) if len(step_sizes) > 1 else ():
                rows[k] = 0
                self._fill(
                    rows[k : k + 1],
                    tangent[k] if tangent.ndim > 1 else tangent,
                    step_sizes[k : k + 1],
                )

    def _write(self, rows: Array, tangent: Array, step_sizes: Sequence[float]) -> None:
        found, y = self._follow(tangent, step_sizes), self.primals.y
        for block, value in zip(
            self.primals.plan.outputs.blocks, self._program.outputs, strict=True
        ):
            if isinstance(moved := found[value], Stack):
                table = np.ascontiguousarray(moved.array).reshape(len(rows), -1).view(np.float64)
                rows[:, block.span] = table - y[block.span]
            elif _is_moved(moved):
                for row, tensor in zip(rows, moved, strict=False):
                    flat = np.ravel(self._kernels.numbers(tensor)).view(np.float64)
                    row[block.span] = flat - y[block.span] if flat.size == block.size else np.nan

    def tangents(self, tangent: Array, step_size: float, seen: Seen) -> None:
        """Shows `seen` the tangent of each float that moves, as it is made."""
        self._follow(tangent, [step_size, -step_size], seen)

    def _follow(
        self, tangent: Array, step_sizes: Sequence[float], seen: Seen | None = None
    ) -> dict[int, Any]:
        """Runs all `step_sizes` side by side."""
        counting.count_runs(len(step_sizes))

        def given(value: int) -> Any:
            here = self.primals.value(value)
            if (change := self.primals.plan.part_for(value, tangent)) is None:
                return here
            base = self._kernels.numbers(here)
            moved = np.broadcast_to(change, (len(step_sizes), *base.shape)).astype(base.dtype)
            moved *= np.reshape(step_sizes, (-1, *[1] * base.ndim))
            moved += base
            return Stack(moved, self._kernels.tensor)

        def apply(op: Op, inputs: list[Any]) -> Sequence[Any]:
            if not any(map(_is_moved, inputs)):
                return self.primals.outputs_of(op, inputs)
            found = self._move(op, inputs, len(step_sizes))
            for value, each in zip(op.outputs, found, strict=True):
                if seen and self._program.values[value].eps:
                    up, down = map(self._kernels.numbers, (each[0], each[1]))
                    if up.shape == down.shape:
                        seen(value, np.asarray(up - down) / (2 * step_sizes[0]), step_sizes[0])
            return found

        return self.primals.plan.forward.run(given, apply)

    def _move(self, op: Op, inputs: list[Any], count: int) -> Sequence[Moved]:
        moved = [each if _is_moved(each) else None for each in inputs]
        if op in self._wide_program.opaque:
            still = list(map(self.primals.value, op.inputs + op.outputs))
            pairs = ([m and m[k : k + 2] for m in moved] for k in range(0, count, 2))
            rows = [magnified(self._wide_program, op, still, pair) for pair in pairs]
            return [list(itertools.chain(*each))[:count] for each in zip(*rows, strict=True)]
        run = self._wide_program.prepared(op, self._wide_program.width)
        if count > 2 and self.primals.plan.keeps_all:
            still = list(map(self.primals.value, op.inputs + op.outputs))
            if (stack := self._kernels.run_stacked(op, run, moved, still)) is not None:
                return [stack]
        columns = [each if _is_moved(each) else [each] * count for each in inputs]
        rows = [run(*given) for given in zip(*columns, strict=True)]
        return list(map(list, zip(*rows, strict=True)))


class OpByOpRun(PerturbedRun):
    """Each step of the program is differenced at a scale of its own, and hands on the change.

    That resolves a slope which no one step size can: where activations vanish, or an output has
    saturated. Each step adds its own rounding to both sides, where differences read it as noise.
    """

    def __init__(self, primals: Primals) -> None:
        super().__init__(primals)
        self.magnitudes, self.has_inner_differences = np.zeros_like(self.magnitudes), True
        self._rng = np.random.default_rng(0)

    def _write(self, rows: Array, tangent: Array, step_sizes: Sequence[float]) -> None:
        plan, each = (
            self.primals.plan,
            np.broadcast_to(tangent, (len(step_sizes), tangent.shape[-1])),
        )
        for k in range(0, len(step_sizes), 2):
            found = self._carry(each[k], step_sizes[k : k + 2])
            for block, value in zip(plan.outputs.blocks, self._program.outputs, strict=True):
                if (change := found[value][1]) is not None:
                    rows[k : k + 2, block.span] = change.reshape(len(change), -1).view(np.float64)

    def tangents(self, tangent: Array, step_size: float, seen: Seen) -> None:
        self._carry(tangent, [step_size, -step_size], seen)

    def _carry(
        self, tangent: Array, step_sizes: Sequence[float], seen: Seen | None = None
    ) -> dict[int, Any]:
        """Each value is a pair: where it stands, and its change at each step or None."""
        counting.count_runs(len(step_sizes))

        def given(value: int) -> tuple[Tensor, Array | None]:
            change = self.primals.plan.part_for(value, tangent)
            changes = None if change is None else np.multiply.outer(np.array(step_sizes), change)
            return self.primals.value(value), changes

        def apply(op: Op, inputs: list[Any]) -> list[tuple[Tensor, Array | None]]:
            here = [tensor for tensor, _ in inputs]
            outputs = self.primals.outputs_of(op, here)
            changes = {j: change for j, (_, change) in enumerate(inputs) if change is not None}
            if changes and any(self._program.values[k].dtype is None for k in op.outputs):
                raise ArithmeticError("a list cannot carry a change")
            found, gain = self._respond(op, here, outputs, changes, abs(step_sizes[0]))
            for j, change in found.items() if seen else ():
                seen(
                    op.outputs[j],
                    np.asarray(change[0] - change[1]) / (2 * step_sizes[0]),
                    gain * step_sizes[0],
                )  # type: ignore[misc]
            return [(tensor, found.get(j)) for j, tensor in enumerate(outputs)]

        return self.primals.plan.forward.run(given, apply)

    def _respond(
        self,
        op: Op,
        here: list[Tensor],
        outputs: Sequence[Tensor],
        changes: dict[int, Array],
        step_size: float,
    ) -> tuple[dict[int, Array], float]:
        """The changes are magnified until the inputs show them, and then until the outputs do.

        Also returns by how much.
        """
        numbers, values = self._kernels.numbers, self._program.values
        bases = {j: numbers(y) for j, y in enumerate(outputs) if values[op.outputs[j]].eps}
        size = max(
            (
                peak(c) / (peak(numbers(here[j])) or peak(c) / step_size or 1)
                for j, c in changes.items()
            ),
            default=0.0,
        )
        if not size or not bases:
            return {}, 1.0

        def differences(gain: float) -> dict[int, Array]:
            moved = [
                Stack(numbers(tensor) + gain * changes[j], self._kernels.tensor)
                if j in changes
                else tensor
                for j, tensor in enumerate(here)
            ]
            found = self._move(op, moved, count := len(next(iter(changes.values()))))
            return {
                j: np.array([numbers(found[j][k]) - y for k in range(count)])
                for j, y in bases.items()
            }

        found = differences(gain := step_size / size)
        for _ in range(0 if op.has(Trait.EXACT) else limits.MAGNIFICATIONS):
            shown = max(
                peak(found[j]) / (peak(y) or 1.0) if y.any() else step_size
                for j, y in bases.items()
            )
            if shown >= step_size * limits.SMALLEST_RESPONSE:
                break
            further = differences(more := gain * step_size / max(shown, EPS64))
            if any(
                not peak(d.sum(axis=0)) <= limits.LARGEST_BEND * peak(d) for d in further.values()
            ):
                break  # it bends on the way
            found, gain = further, more
        for j, base in bases.items():
            found[j] = np.where(np.isinf(base), 0, found[j])
            if not op.has(Trait.EXACT):
                found[j] += (
                    EPS64
                    * np.nan_to_num(base, posinf=0, neginf=0)
                    * (self._rng.random(base.shape) - 0.5)
                )
        return {j: change / gain for j, change in found.items()}, gain
