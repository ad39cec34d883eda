"""The right derivative, sampled on demand to explain a fault that is already confirmed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gradcheck.numerics.directions import signed_weights
from gradcheck.numerics.gauge import Effort, Gauge
from gradcheck.numerics.probe import Probe
from gradcheck.numerics.problem import Array, Block, Problem, dot, norm, peak
from gradcheck.numerics.slopes import Slopes


class Truth(Protocol):
    problem: Problem
    rng: np.random.Generator

    def claimed(self, cotangent: Array, entries: Sequence[int]) -> Array:
        """Autodiff's gradient at `entries`."""

    def gradient(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        """The right gradient at `entries`, and how far off it may be."""

    def along(self, vector: Array) -> tuple[Array, Array] | None:
        """The right slope of every output along `vector`, and how far off it may be."""

    def cotangent(self, entries: Sequence[int]) -> Array:
        """A random cotangent that weighs only outputs measured well for `entries`."""

    def disagrees(self, block: Block, among: Array) -> bool:
        """Whether anything is wrong among the flagged entries of one input."""

    def elsewhere(self) -> Truth | None:
        """The same at a nearby point."""


def claimed_gradient(problem: Problem, x: Array, cotangent: Array, entries: Sequence[int]) -> Array:
    if not problem.forward_mode:
        return problem.pull(cotangent, x)[list(entries)].astype(np.float64)
    return np.array([dot(cotangent, problem.push(problem.inputs.one_hot(i), x)) for i in entries])


class MeasuredTruth:
    """The truth by finite differences. Columns are kept sparse: only outputs that moved."""

    def __init__(self, gauge: Gauge) -> None:
        self.gauge, self.problem, self.rng = gauge, gauge.problem, gauge.rng
        self._columns: dict[int, tuple[Array, Array, Array]] = {}

    def _measure(self, slopes: Slopes) -> tuple[Array, Array, Array]:
        moved = np.flatnonzero(slopes.moved)
        value, bound = (a[moved].astype(np.float64) for a in (slopes.value, slopes.bound))
        return (
            moved,
            value,
            np.where(slopes.kink[moved], np.inf, self.gauge.tolerance(value, bound)),
        )

    def _column(self, entry: int) -> tuple[Array, Array, Array]:
        if entry not in self._columns:
            gauge, direction = self.gauge, self.gauge.entry_direction(entry)
            column = self._measure(
                gauge.columns.get(entry) or gauge.slopes(direction, Effort.QUICK)
            )
            rough = not column[2].max(initial=0.0) <= 10 * gauge.goal * peak(column[1])
            if rough and entry not in gauge.columns:
                column = self._measure(gauge.slopes(direction, Effort.SPARSE))
            self._columns[entry] = column
        return self._columns[entry]

    def claimed(self, cotangent: Array, entries: Sequence[int]) -> Array:
        return claimed_gradient(self.problem, self.gauge.x, cotangent, entries)

    def gradient(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        values, bounds = np.zeros((2, len(entries)))
        for k, entry in enumerate(entries):
            moved, value, bound = self._column(entry)
            weights = cotangent[moved]
            values[k] = dot(weights, value)
            bounds[k] = 2 * norm(np.where(weights != 0, weights * bound, 0))
        return values, bounds + 16 * self.gauge.eps * peak(values)

    def along(self, vector: Array) -> tuple[Array, Array] | None:
        moving = np.flatnonzero(vector)
        if len(moving) == 1 or all(int(i) in self.gauge.columns for i in moving[:4096]):
            value, bound = np.zeros((2, self.gauge.y.size))
            for entry in moving.tolist():
                moved, slopes, bounds = self._column(entry)
                value[moved] += vector[entry] * slopes
                bound[moved] += abs(vector[entry]) * bounds
            return value, bound
        unit = float(np.median(self.gauge.scales.even[moving[:4096]]))
        direction = self.gauge.scales.along(vector, np.full_like(self.gauge.x, unit))
        measured = self.gauge.slopes(direction, Effort.QUICK)
        return measured.value / unit, self.gauge.tolerance(measured.value, measured.bound) / unit

    def cotangent(self, entries: Sequence[int]) -> Array:
        cotangent = signed_weights(self.rng, self.gauge.y.size).astype(self.problem.outputs.dtype)
        for entry in entries:
            moved, _, bound = self._column(entry)
            cotangent[moved[~np.isfinite(bound)]] = 0
        return cotangent

    def disagrees(self, block: Block, among: Array) -> bool:
        moving = np.zeros(self.gauge.x.size, bool)
        moving[block.span] = np.repeat(among.ravel(), block.width)
        moving &= self.gauge.scales.movable
        if not moving.any():
            return False
        probe = Probe(self.gauge, self.gauge.random_direction(moving), Effort.QUICK)
        return not probe.compare(probe.cotangent(), [block]).agrees

    def elsewhere(self) -> Truth | None:
        gauge = self.gauge
        units = np.where(gauge.x != 0, gauge.scales.relative, gauge.scales.even)
        nearby = gauge.at(
            signed_weights(self.rng, gauge.x.size) * units * gauge.scales.movable, 0.25
        )
        other = Gauge(self.problem, self.rng, x=nearby)
        other.eps = gauge.eps
        return MeasuredTruth(other) if np.isfinite(other.y).all() else None
