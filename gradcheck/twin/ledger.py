"""The ledger: finds the ops at which a gradient and its slope part ways.

Give every value of a program its tangent, from finite differences, and its cotangent, from the
backward pass. If an op's rule is right, then ⟨cotangent, tangent⟩ summed over its outputs equals
the same sum over its inputs. The difference between the two sums is the op's imbalance.

The whole gap between a gradient and its slope is the sum of all imbalances, so a wrong op stands
out. An op shows none if it is wrong only in directions that never reach it, or if its result has no
effect.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradcheck import clock, counting
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import CHUNK, EPS64, Array, dot, finite, norm, peak
from gradcheck.numerics.vectors import Vector
from gradcheck.program.kernels import Width
from gradcheck.program.program import Op, Tensor, Trait
from gradcheck.twin.perturbed import PerturbedRun
from gradcheck.twin.transients import is_a_view

Cotangents = list[tuple[int, Tensor]]  # values of the program, each with its cotangent


@dataclass(frozen=True)
class Imbalance:
    """How far one op is from conserving ⟨cotangent, tangent⟩."""

    size: float = 0.0  # the sum over its outputs, less that over its inputs
    scale: float = 0.0  # the size of the terms of those sums
    noise: float = 0.0  # the imbalance that a right op may show
    tangent_noise: float = 0.0  # the part of `noise` that comes from the finite differences
    not_finite: bool = False  # it gets a finite cotangent, and hands on one that is not
    unusable: bool = False  # its backward pass raises, or gives the wrong shape

    @property
    def is_significant(self) -> bool:
        least = self.noise + limits.ALLOWANCE_64 * self.scale
        return self.not_finite or self.unusable or abs(self.size) > least

    def __add__(self, other: Imbalance) -> Imbalance:
        return Imbalance(
            self.size + other.size,
            math.hypot(self.scale, other.scale),
            self.noise + other.noise,
            self.tangent_noise + other.tangent_noise,
            self.not_finite or other.not_finite,
            self.unusable or other.unusable,
        )


class Ledger:
    """Holds the value and the tangent of everything in a forward pass, to compute imbalances."""

    def __init__(self, run: PerturbedRun, tangent: Vector, step_size: float) -> None:
        """With a `step_size` of 0 it has no tangents, and shows only what is not finite."""
        self._primals = primals = run.primals
        self._input_tangent, self._step_size, self._wide = tangent, step_size, primals.plan.wide
        self._kernels, self._program = self._wide.kernels, self._wide.program
        used = (k for op in self._program.forward for k in op.inputs + op.outputs)
        views = (op for op in self._program.forward if is_a_view(self._wide, op))
        self._views = {k: op for op in views for k in op.outputs}
        counting.count_runs()
        self._values = primals.values(k for k in used if k not in primals.plan.transient)
        self._tangents: dict[int, Array] = {}
        self._step_sizes: dict[int, float] = {}  # at which each tangent was measured
        if step_size:
            run.inner_tangents(tangent, step_size, self._note_tangent)

    def backward_pass(self, cotangent: Array, through_stops: bool = True) -> dict[Op, Imbalance]:
        """Runs the framework's built-in rules one op at a time, and gives each op's imbalance.

        A stop hands nothing on, so its imbalance is all that reaches it. With `through_stops` the
        cotangent goes on all the same, which shows the ops behind a stop too. But then several
        stops in a row each count the same cotangent.
        """
        counting.count_runs()
        pending, imbalances = dict[int, Tensor](), dict[Op, Imbalance]()

        def accumulate(value: int, more: Tensor) -> None:
            known = pending.get(value)
            pending[value] = more if known is None else self._kernels.add(known, more)

        arrays = self._primals.plan.outputs.unpack(cotangent)
        for value, array in zip(self._program.outputs, arrays, strict=True):
            accumulate(value, self._wide.cast(self._kernels.tensor(array), value, self._wide.width))
        for op in reversed(self._primals.plan.forward.ops):
            given = [pending.pop(k, None) for k in op.outputs]
            if all(each is None for each in given):
                continue
            clock.tick()
            imbalance, of_inputs = self._through(op, given, through_stops)
            imbalances[op] = imbalance
            for value, each in of_inputs:
                if value not in self._program.leaves and not imbalance.unusable:
                    accumulate(value, self._without_nan(each) if imbalance.not_finite else each)
        return imbalances

    def _through(
        self, op: Op, given: list[Tensor | None], through_stops: bool
    ) -> tuple[Imbalance, Cotangents]:
        """One op's imbalance, and the cotangents of its inputs."""
        of_outputs = self._floats(zip(op.outputs, given, strict=True))
        eps = self._wide.eps_of(op)
        if op.has(Trait.STOPS):
            handed_on = [(op.inputs[0], given[0])] if through_stops else []
            return self.imbalance(of_outputs, [], eps), handed_on
        if (of_inputs := self._vjp(op, given)) is None:
            return replace(self.imbalance(of_outputs, [], eps), unusable=True), []
        return self.imbalance(of_outputs, self._floats(of_inputs), eps), of_inputs

    def imbalance(self, of_outputs: Cotangents, of_inputs: Cotangents, eps: float) -> Imbalance:
        """`eps` is that of the type which the op runs in."""
        size = scale = weight = length = magnitude = step_size = 0.0
        is_finite, unusable = {1: True, -1: True}, False
        for sign, cotangents in ((1, of_outputs), (-1, of_inputs)):
            for value, tensor in cotangents:
                if (numbers := self._kernels.numbers(tensor)).shape != self._shape(value):
                    unusable = True
                    continue
                cotangent = finite(numbers)
                is_finite[sign] &= cotangent is numbers
                if (tangent := self._tangent(value)) is None:
                    continue
                for one, other in _in_pieces(cotangent, tangent):
                    size += sign * dot(one, other)
                    scale = math.hypot(scale, norm(one * other))
                    length = math.hypot(length, norm(one))
                source, weight, length = self._source(value), weight + length, 0.0
                step_size = step_size or self._step_sizes.get(source, 0.0)
                magnitude = max(magnitude, self._magnitude(source))
        # A kernel may round a result at the size of its inputs, as a log-softmax does.
        step_size = step_size or self._step_size or 1.0
        tangent_noise = limits.FEW_ULPS * EPS64 * weight * magnitude / step_size
        noise = tangent_noise + limits.SUSPICION * limits.allowance(eps) * scale
        not_finite = is_finite[1] and not is_finite[-1]
        return Imbalance(size, scale, noise, tangent_noise, not_finite, unusable)

    def _floats(self, cotangents: Iterable[tuple[int, Tensor | None]]) -> Cotangents:
        return [(k, c) for k, c in cotangents if c is not None and self._program.values[k].eps]

    def _value(self, value: int) -> Tensor:
        return self._values[value] if value in self._values else self._primals.value(value)

    def _shape(self, value: int) -> tuple[int, ...]:
        if value in self._values:
            return tuple(self._kernels.numbers(self._values[value]).shape)
        return self._program.values[value].shape

    def _source(self, value: int) -> int:
        """The value that this one is a view of, or else itself."""
        while (op := self._views.get(value)) is not None:
            (value,) = self._program.floats(op.inputs)
        return value

    def _magnitude(self, value: int) -> float:
        if value in self._program.leaves:  # which need not be widened for this
            return peak(self._primals.leaf(value))
        return peak(self._kernels.numbers(self._value(value)))

    def _note_tangent(self, value: int, tangent: Array, step_size: float) -> None:
        if tangent.shape == self._shape(value):
            self._tangents[value], self._step_sizes[value] = finite(tangent), step_size

    def _tangent(self, value: int) -> Array | None:
        if not self._step_size or value not in self._program.varying:
            return None
        views = list[tuple[Op, int]]()
        while (op := self._views.get(value)) is not None:
            views.append((op, value))
            (value,) = self._program.floats(op.inputs)
        tangent = self._tangents.get(value)
        if value in self._program.leaves:
            tangent = self._primals.plan.part_for(value, self._input_tangent)
        if tangent is None or not views:
            return tangent
        tensor = self._wide.cast(self._kernels.tensor(tangent), value, Width.DOUBLE)
        # A view is linear, so it maps a tangent just as it maps a value.
        for op, output in reversed(views):
            inputs = [tensor if k in self._program.varying else self._value(k) for k in op.inputs]
            tensor = self._wide.run(op, inputs)[op.outputs.index(output)]
        return self._kernels.numbers(tensor)

    def _without_nan(self, cotangent: Tensor) -> Tensor:
        """So that only the op at which it arises is blamed."""
        numbers = self._kernels.numbers(cotangent)
        zero = np.zeros((), numbers.dtype)
        return self._kernels.tensor(np.where(np.isfinite(numbers), numbers, zero))

    def _vjp(self, op: Op, given: list[Tensor | None]) -> Cotangents | None:
        """None if the op's rule raises."""
        values, inputs = self._program.values, list(map(self._value, op.inputs))
        varying = [k for k in dict.fromkeys(op.inputs) if k in self._program.varying]
        varying = [k for k in varying if values[k].eps or values[k].dtype is None]
        if not varying:
            return []

        def run(*sources: Tensor) -> list[Tensor]:
            moved = dict(zip(varying, sources, strict=True))
            return self._wide.run(op, list(map(moved.get, op.inputs, inputs)))

        try:
            found = self._kernels.vjp(run, [inputs[op.inputs.index(k)] for k in varying], given)
        except self._kernels.cannot_run():
            return None
        return [(k, each) for k, each in zip(varying, found, strict=True) if each is not None]


def _in_pieces(one: Array, other: Array) -> Iterator[tuple[Array, Array]]:
    """Two arrays as rows of real float64 numbers. Neither is copied whole, whatever its strides."""
    dtype = "c16" if one.dtype.kind == "c" or other.dtype.kind == "c" else "f8"
    flags: Any = ["buffered", "external_loop", "zerosize_ok"]
    for a, b in np.nditer([one, other], flags, op_dtypes=[dtype, dtype], buffersize=CHUNK):
        yield np.ascontiguousarray(a).view(float), np.ascontiguousarray(b).view(float)


def absorbed_slope(run: PerturbedRun, cotangent: Array, tangent: Vector, step_size: float) -> float:
    """The part of a slope that a difference misses, as some value is too coarse to show a change.

    That part shows as imbalances that are each too small to be a fault.
    """
    wide = run.primals.plan.wide
    if wide.width != Width.DOUBLE:
        return 0.0
    try:
        imbalances = Ledger(run, tangent, step_size).backward_pass(cotangent).items()
    except wide.kernels.cannot_run():
        return 0.0
    small = [each for op, each in imbalances if not each.is_significant and not op.has(Trait.STOPS)]
    # Where a value leaps, as singular vectors do at a tie, its tangent is huge and a real fault
    # looks small beside it. So no more is excused than the differences' own rounding explains.
    explained = math.fsum(each.tangent_noise for each in small)
    return min(abs(math.fsum(each.size for each in small)), explained)
