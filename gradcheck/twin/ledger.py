"""Across a step, ⟨cotangent, tangent⟩ is conserved if its rule is right.

So the gap between a gradient and its slope is the sum of the steps' jumps. A step that is wrong
only in directions that never reach it, or whose result has no effect, shows no jump. A gap that no
step owns is the measurement's own error.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gradcheck import clock, counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS64, Array, dot, norm, peak, widen
from gradcheck.program.interpreter import Interpreter
from gradcheck.program.kernels import Width
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.perturbed import PerturbedRun

Gradients = Iterable[tuple[int, Tensor]]  # values, each with a gradient for it


@dataclass
class Imbalance:
    size: float = 0.0  # the product after a step, less that before it
    scale: float = 0.0  # of those products
    noise: float = 0.0  # that a right step may show
    coarse: float = 0.0  # the part of it that the tangents' own rounding brings
    not_finite: bool = False  # it receives a finite gradient, and hands on one that is not
    unusable: bool = False  # its backward pass raises, or gives the wrong shape

    @property
    def is_owned(self) -> bool:
        least = self.noise + limits.ALLOWANCE_64 * self.scale
        return self.not_finite or self.unusable or abs(self.size) > least

    def __add__(self, other: Imbalance) -> Imbalance:
        return Imbalance(
            self.size + other.size,
            math.hypot(self.scale, other.scale),
            self.noise + other.noise,
            self.coarse + other.coarse,
            self.not_finite or other.not_finite,
            self.unusable or other.unusable,
        )


def _real(values: Array) -> Array:
    return np.ravel(widen(values) if values.itemsize < 8 or values.dtype == "c8" else values).view(
        float
    )


def _finite(values: Array) -> Array:
    return values if math.isfinite(values.sum()) else np.where(np.isfinite(values), values, 0)


class Ledger:
    def __init__(self, moving: PerturbedRun, vector: Array, step_size: float) -> None:
        """With a `step_size` of 0 there are no tangents, and it shows only what is not finite."""
        self._standing = primals = moving.primals
        self._vector, self._step_size = vector, step_size
        self._wide_program = wide = primals.plan.wide
        self._kernels, self._program = wide.kernels, wide.program
        used = (k for op in self._program.forward for k in op.inputs + op.outputs)
        every = Interpreter(
            self._program.forward, (k for k in used if k not in self._program.leaves)
        )
        counting.count_runs()
        self._values = every.run(primals.value, primals.outputs_of)
        self._tangents: dict[int, Array] = {}
        self._step_sizes: dict[int, float] = {}  # the size of the step that gave each tangent
        if step_size:
            moving.tangents(vector, step_size, self._note_tangent)

    def _value(self, value: int) -> Tensor:
        return self._values[value] if value in self._values else self._standing.value(value)

    def _note_tangent(self, value: int, tangent: Array, step_size: float) -> None:
        if tangent.shape == self._shape(value):
            self._tangents[value], self._step_sizes[value] = _finite(_real(tangent)), step_size

    def _tangent(self, value: int) -> Array | None:
        part = self._standing.plan.part_for(value, self._vector) if self._step_size else None
        return self._tangents.get(value) if part is None else _real(part)

    def jump(
        self, output_cotangents: Gradients, input_cotangents: Gradients, eps: float = EPS64
    ) -> Imbalance:
        """`eps` is the last place of the step's own arithmetic."""
        jump, weight, magnitudes, finite = Imbalance(), 0.0, 0.0, {1: True, -1: True}
        step_size = 0.0
        for sign, gradients in ((1, output_cotangents), (-1, input_cotangents)):
            for value, tensor in gradients:
                if (numbers := self._kernels.numbers(tensor)).shape != self._shape(value):
                    jump.unusable = True
                    continue
                gradient = _finite(raw := _real(numbers))
                finite[sign] &= gradient is raw
                if (tangent := self._tangent(value)) is not None:
                    products = gradient * tangent
                    jump.size += sign * dot(gradient, tangent)
                    jump.scale = math.hypot(jump.scale, norm(products))
                    weight += norm(gradient)
                    step_size = step_size or self._step_sizes.get(value, 0.0)
                    magnitudes = max(magnitudes, peak(self._kernels.numbers(self._value(value))))
        # A kernel may round a result at the size of its inputs, as a log-softmax does.
        jump.coarse = (
            limits.FEW_ULPS * EPS64 * weight * magnitudes / (step_size or self._step_size or 1.0)
        )
        jump.noise = jump.coarse + limits.SUSPICION * limits.allowance(eps) * jump.scale
        jump.not_finite = finite[1] and not finite[-1]
        return jump

    def _shape(self, value: int) -> tuple[int, ...]:
        if value in self._values:
            return tuple(self._kernels.numbers(self._values[value]).shape)
        return self._program.values[value].shape

    def sweep(self, cotangent: Array, through_stops: bool = True) -> dict[Op, Imbalance]:
        """One backward pass by the framework's own rules, a step at a time.

        A stop's jump is all that flows there. `through_stops` shows the steps behind it too, but
        then stops in a row count the same flow.
        """
        plan, output_cotangents, jumps = (
            self._standing.plan,
            dict[int, Tensor](),
            dict[Op, Imbalance](),
        )

        counting.count_runs()

        def hand_on(value: int, gradient: Tensor) -> None:
            known = output_cotangents.get(value)
            output_cotangents[value] = (
                gradient if known is None else self._kernels.add(known, gradient)
            )

        for value, vector in zip(
            self._program.outputs, plan.outputs.unpack(cotangent), strict=True
        ):
            hand_on(
                value,
                self._wide_program.cast(
                    self._kernels.tensor(vector), value, self._wide_program.width
                ),
            )
        for op in reversed(self._program.forward):
            given = [output_cotangents.pop(k, None) for k in op.outputs]
            came = [(k, g) for k, g in zip(op.outputs, given, strict=True) if g is not None]
            if not came:
                continue
            clock.tick()
            stops = op.has(Trait.STOPS)
            went = [(op.inputs[0], given[0])] * through_stops if stops else self._vjp(op, given)
            floats = [
                [(k, g) for k, g in each if self._program.values[k].eps]
                for each in (came, went or [])
            ]
            jumps[op] = self.jump(
                floats[0], [] if stops else floats[1], self._wide_program.eps_of(op)
            )
            jumps[op].unusable |= went is None
            for value, gradient in went or ():
                if value not in self._program.leaves and not jumps[op].unusable:
                    hand_on(
                        value, self._without_nan(gradient) if jumps[op].not_finite else gradient
                    )
        return jumps

    def _without_nan(self, gradient: Tensor) -> Tensor:
        numbers = self._kernels.numbers(gradient)
        return self._kernels.tensor(
            np.where(np.isfinite(numbers), numbers, np.zeros((), numbers.dtype))
        )

    def _vjp(self, op: Op, given: list[Tensor | None]) -> list[tuple[int, Tensor]] | None:
        values, inputs = self._program.values, list(map(self._value, op.inputs))
        moving = [k for k in dict.fromkeys(op.inputs) if k in self._program.varying]
        moving = [k for k in moving if values[k].eps or values[k].dtype is None]

        def run(*sources: Tensor) -> list[Tensor]:
            moved = dict(zip(moving, sources, strict=True))
            return self._wide_program.run(
                op, [moved.get(k, t) for k, t in zip(op.inputs, inputs, strict=True)]
            )

        try:
            sources = [inputs[op.inputs.index(k)] for k in moving]
            found = self._kernels.vjp(run, sources, given) if moving else []
        except self._kernels.cannot_run:
            return None
        return [(k, g) for k, g in zip(moving, found, strict=True) if g is not None]


def absorbed(moving: PerturbedRun, cotangent: Array, vector: Array, step_size: float) -> float:
    """The part of a difference's error that arises where a result is too coarse to change."""
    wide = moving.primals.plan.wide
    if wide.width != Width.DOUBLE:
        return 0.0
    try:
        jumps = Ledger(moving, vector, step_size).sweep(cotangent)
    except wide.kernels.cannot_run:
        return 0.0
    unowned = [j for op, j in jumps.items() if not j.is_owned and not op.has(Trait.STOPS)]
    # Where a value leaps, as singular vectors do at a tie, a whole fault is within its allowance.
    return min(abs(math.fsum(j.size for j in unowned)), math.fsum(j.coarse for j in unowned))
