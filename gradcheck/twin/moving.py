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
from gradcheck.program.program import Step, Tensor, Trait
from gradcheck.twin.sealed import magnified
from gradcheck.twin.standing import Standing

Moved = Sequence[Tensor]  # one value at each of the steps that are being taken
Seen = Callable[[int, Array, float], None]  # a value, its tangent, and the step size that gave it


def _is_moved(value: Any) -> bool:
    return isinstance(value, list | Stack)


class Moving:
    """All the steps of the program move together, by the step size that was asked for."""

    eps = EPS64

    def __init__(self, standing: Standing) -> None:
        self.standing, self._widened, plan = standing, standing.plan.widened, standing.plan
        self._kernels, self._program = self._widened.kernels, self._widened.program
        self.largest_rounding, self.costly = plan.largest_rounding, plan.costly
        self.blurred = plan.is_blurred
        self.level = plan.outputs.magnitudes(standing.y)
        for block, value in zip(plan.outputs.blocks, self._program.outputs, strict=True):
            self.level[block.span] *= value in self._program.varying  # a constant is exact

    def changes(self, vector: Array, steps: Sequence[float]) -> Array:
        rows = np.zeros((len(steps), self.level.size))
        batch = 2 * max(limits.LARGEST_KEPT // self.standing.plan.largest, 1)  # in mirrored pairs
        for start in range(0, len(steps), batch):
            span = slice(start, start + batch)
            self._fill(rows[span], vector[span] if vector.ndim > 1 else vector, steps[span])
        rows[:, self.standing.plan.masked] = 0
        return rows

    def _fill(self, rows: Array, vector: Array, steps: Sequence[float]) -> None:
        try:
            self._write(rows, vector, steps)
        except self._kernels.outside_domain:  # at one step at least
            rows[...] = np.nan
            for k in range(len(steps)) if len(steps) > 1 else ():
                rows[k] = 0
                self._fill(
                    rows[k : k + 1], vector[k] if vector.ndim > 1 else vector, steps[k : k + 1]
                )

    def _write(self, rows: Array, vector: Array, steps: Sequence[float]) -> None:
        found, y = self._follow(vector, steps), self.standing.y
        for block, value in zip(
            self.standing.plan.outputs.blocks, self._program.outputs, strict=True
        ):
            if isinstance(moved := found[value], Stack):
                table = np.ascontiguousarray(moved.array).reshape(len(rows), -1).view(np.float64)
                rows[:, block.span] = table - y[block.span]
            elif _is_moved(moved):
                for row, tensor in zip(rows, moved, strict=False):
                    flat = np.ravel(self._kernels.numbers(tensor)).view(np.float64)
                    row[block.span] = flat - y[block.span] if flat.size == block.size else np.nan

    def tangents(self, vector: Array, step: float, seen: Seen) -> None:
        """Shows `seen` the tangent of each float that moves, as it is made."""
        self._follow(vector, [step, -step], seen)

    def _follow(
        self, vector: Array, steps: Sequence[float], seen: Seen | None = None
    ) -> dict[int, Any]:
        """Runs all `steps` side by side."""
        counting.count_runs(len(steps))

        def given(value: int) -> Any:
            here = self.standing.value(value)
            if (change := self.standing.plan.part_for(value, vector)) is None:
                return here
            base = self._kernels.numbers(here)
            moved = np.broadcast_to(change, (len(steps), *base.shape)).astype(base.dtype)
            moved *= np.reshape(steps, (-1, *[1] * base.ndim))
            moved += base
            return Stack(moved, self._kernels.tensor)

        def apply(op: Step, inputs: list[Any]) -> Sequence[Any]:
            if not any(map(_is_moved, inputs)):
                return self.standing.outputs_of(op, inputs)
            found = self._move(op, inputs, len(steps))
            for value, each in zip(op.outputs, found, strict=True):
                if seen and self._program.values[value].eps:
                    up, down = map(self._kernels.numbers, (each[0], each[1]))
                    if up.shape == down.shape:
                        seen(value, np.asarray(up - down) / (2 * steps[0]), steps[0])
            return found

        return self.standing.plan.forward.run(given, apply)

    def _move(self, op: Step, inputs: list[Any], count: int) -> Sequence[Moved]:
        moved = [each if _is_moved(each) else None for each in inputs]
        if op in self._widened.narrower:
            still = list(map(self.standing.value, op.inputs + op.outputs))
            pairs = ([m and m[k : k + 2] for m in moved] for k in range(0, count, 2))
            rows = [magnified(self._widened, op, still, pair) for pair in pairs]
            return [list(itertools.chain(*each))[:count] for each in zip(*rows, strict=True)]
        run = self._widened.prepared(op, self._widened.width)
        if count > 2 and self.standing.plan.keeps_all:
            still = list(map(self.standing.value, op.inputs + op.outputs))
            if (stack := self._kernels.run_stacked(op, run, moved, still)) is not None:
                return [stack]
        columns = [each if _is_moved(each) else [each] * count for each in inputs]
        rows = [run(*given) for given in zip(*columns, strict=True)]
        return list(map(list, zip(*rows, strict=True)))


class Stepwise(Moving):
    """Each step of the program is differenced at a scale of its own, and hands on the change.

    That resolves a slope which no one step size can: where activations vanish, or an output has
    saturated. Each step adds its own rounding to both sides, where differences read it as noise.
    """

    def __init__(self, standing: Standing) -> None:
        super().__init__(standing)
        self.level, self.blurred = np.zeros_like(self.level), True
        self._rng = np.random.default_rng(0)

    def _write(self, rows: Array, vector: Array, steps: Sequence[float]) -> None:
        plan, each = self.standing.plan, np.broadcast_to(vector, (len(steps), vector.shape[-1]))
        for k in range(0, len(steps), 2):
            found = self._carry(each[k], steps[k : k + 2])
            for block, value in zip(plan.outputs.blocks, self._program.outputs, strict=True):
                if (change := found[value][1]) is not None:
                    rows[k : k + 2, block.span] = change.reshape(len(change), -1).view(np.float64)

    def tangents(self, vector: Array, step: float, seen: Seen) -> None:
        self._carry(vector, [step, -step], seen)

    def _carry(
        self, vector: Array, steps: Sequence[float], seen: Seen | None = None
    ) -> dict[int, Any]:
        """Each value is a pair: where it stands, and its change at each step or None."""
        counting.count_runs(len(steps))

        def given(value: int) -> tuple[Tensor, Array | None]:
            change = self.standing.plan.part_for(value, vector)
            changes = None if change is None else np.multiply.outer(np.array(steps), change)
            return self.standing.value(value), changes

        def apply(op: Step, inputs: list[Any]) -> list[tuple[Tensor, Array | None]]:
            here = [tensor for tensor, _ in inputs]
            outputs = self.standing.outputs_of(op, here)
            changes = {j: change for j, (_, change) in enumerate(inputs) if change is not None}
            if changes and any(self._program.values[k].dtype is None for k in op.outputs):
                raise ArithmeticError("a list cannot carry a change")
            found, gain = self._respond(op, here, outputs, changes, abs(steps[0]))
            for j, change in found.items() if seen else ():
                seen(
                    op.outputs[j],
                    np.asarray(change[0] - change[1]) / (2 * steps[0]),
                    gain * steps[0],
                )  # type: ignore[misc]
            return [(tensor, found.get(j)) for j, tensor in enumerate(outputs)]

        return self.standing.plan.forward.run(given, apply)

    def _respond(
        self,
        op: Step,
        here: list[Tensor],
        outputs: Sequence[Tensor],
        changes: dict[int, Array],
        step: float,
    ) -> tuple[dict[int, Array], float]:
        """The changes are magnified until the inputs show them, and then until the outputs do.

        Also returns by how much.
        """
        numbers, values = self._kernels.numbers, self._program.values
        bases = {j: numbers(y) for j, y in enumerate(outputs) if values[op.outputs[j]].eps}
        size = max(
            (peak(c) / (peak(numbers(here[j])) or peak(c) / step or 1) for j, c in changes.items()),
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

        found = differences(gain := step / size)
        for _ in range(0 if op.has(Trait.EXACT) else limits.ATTEMPTS):
            shown = max(
                peak(found[j]) / (peak(y) or 1.0) if y.any() else step for j, y in bases.items()
            )
            if shown >= step * limits.SHARP:
                break
            further = differences(more := gain * step / max(shown, EPS64))
            if any(not peak(d.sum(axis=0)) <= limits.SHARP * peak(d) for d in further.values()):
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
