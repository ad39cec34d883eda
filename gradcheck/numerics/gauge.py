"""Measures slopes of a problem at one point, with as much effort as the caller asks for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum

import numpy as np

from gradcheck.numerics.directions import Direction, Scales, signed_weights
from gradcheck.numerics.problem import EPS32, Array, Problem, dot, norm, peak, thinned
from gradcheck.numerics.slopes import Ladder, Slopes, read
from gradcheck.numerics.staircase import distant_grain, rounding_grain

# Right gradient code still rounds, approximates, and keeps constants in float32.
_ALLOWANCE_32, ALLOWANCE_64 = 1e-4, 1e-7
_MOST_EXCUSED = 1.5e-3  # the caps on noise in autodiff and on drift, together


class Effort(IntEnum):
    QUICK = 0
    SPARSE = 1
    FULL = 2


class Gauge:
    def __init__(
        self,
        problem: Problem,
        rng: np.random.Generator,
        rtol: float = 0.0,
        atol: float = 0.0,
        x: Array | None = None,
    ) -> None:
        self.problem, self.rng, self.rtol, self.atol = problem, rng, rtol, atol
        self.x = problem.x if x is None else x
        self.y = problem.evaluate(self.x)
        self.level = np.abs(self.y)
        self.eps = max(problem.inputs.eps, problem.outputs.eps)
        self.scales = Scales(problem.inputs, self.x)
        # Reused, since touching fresh memory costs as much as the arithmetic on it.
        self._point = np.empty_like(self.x)
        self._quick_ladder = np.empty((2, 4, self.y.size), self.y.dtype)
        self.columns: dict[int, Slopes] = {}  # filled where the whole Jacobian is measured

    @property
    def single(self) -> bool:
        """Whether the work is done in single precision, or less."""
        return self.eps >= EPS32

    @property
    def allowance(self) -> float:
        """The relative error that is never held against a gradient."""
        return max(_ALLOWANCE_32, 4 * self.eps) if self.single else ALLOWANCE_64

    @property
    def goal(self) -> float:
        """The relative precision at which more evaluations stop being worth their cost."""
        return 1e-3 if self.single else 4e-7

    def look_inside(self) -> None:
        """Lowers the working precision to that of the narrowest type inside the function."""
        self.eps = max(self.eps, self.problem.anatomy().eps)

    def tolerance(self, value: Array, bound: Array) -> Array:
        """How far autodiff may lie from a measured slope, before the user's overrides."""
        size = np.abs(value)
        # A slope that is mostly error may converge more slowly than its bound assumes.
        unresolved = 7 * bound * np.minimum(1, (2 * bound / (size + 1e-300)) ** 2)
        margin = np.maximum(unresolved, np.minimum(8 * bound, _ALLOWANCE_32 * size))
        return np.asarray(bound + np.maximum(margin, self.allowance * size))

    def excusable(self, size: Array | float, bound: Array | float, direction: Direction) -> Array:
        """What `confirm` may yet put down to rounding, for an input that is ill-conditioned."""
        drift = 16 * direction.quantum / direction.unit
        return np.asarray(np.minimum(_MOST_EXCUSED * size, 10 * bound + drift * size) * self.single)

    def override(self, value: Array) -> Array:
        return np.asarray(self.atol + self.rtol * np.abs(value))

    def at(self, vector: Array, step: float, out: Array | None = None) -> Array:
        point: Array = np.multiply(vector, step, out=out)
        point += self.x
        return point

    def slopes(self, direction: Direction, effort: Effort) -> Slopes:
        """The slope of every output along `direction`."""

        def change(step: float, out: Array | None = None) -> Array:
            moved = self.problem.evaluate(self.at(direction.vector, step, self._point))
            return np.asarray(np.subtract(moved, self.y, out=out))

        if effort == Effort.QUICK:
            steps = direction.quick_steps(self.eps)
            return read(_climb(steps, change, self.level, room=self._quick_ladder), self.eps)
        sparse = effort == Effort.SPARSE
        steps = direction.sparse_steps(self.eps) if sparse else direction.full_steps()
        ladder = _climb(steps, change, self.level, direction.quantum)
        return read(ladder, self.eps, self._grain(ladder, direction, change, 1.0))

    def series(self, cotangent: Array, direction: Direction) -> tuple[Ladder, Array]:
        """The full ladder of one weighted sum of outputs, and the noise that it hides."""
        project = projection(cotangent, self.y)

        def change(step: float, out: Array | None = None) -> Array:
            total = project(self.problem.evaluate(self.at(direction.vector, step)))
            return np.asarray(np.positive([total], out=out))

        level = np.array([norm(cotangent * self.y)])
        ladder = _climb(direction.full_steps(), change, level, direction.quantum)
        grain = self._grain(ladder, direction, change, peak(cotangent))
        if grain[0]:  # the rounding of one type may hide the coarser staircase of another
            above = replace(ladder, level=np.maximum(level, 2 * grain / self.eps))
            grain = np.maximum(grain, self._grain(above, direction, change, peak(cotangent)))
        return ladder, np.maximum(
            grain, distant_grain(ladder, self.eps, change, self.problem.anatomy)
        )

    def _grain(
        self, ladder: Ladder, direction: Direction, change: Callable[[float], Array], weight: float
    ) -> Array:
        grain = rounding_grain(ladder, self.eps, direction.quantum, change, self.problem.anatomy)
        if grain.any() and not self.single:
            self.look_inside()
        # An output that never moves may have saturated at the scale of its neighbours.
        still = ~(ladder.up.any(axis=0) | ladder.down.any(axis=0))
        grain[still] = self.eps / 4 * weight * (peak(thinned(self.level)) or 1.0)
        return grain

    def analytic(self, cotangent: Array, vector: Array, x: Array | None = None) -> float:
        """Autodiff's slope of the weighted outputs along `vector`."""
        x = self.x if x is None else x
        if self.problem.forward_mode:
            return sparse_dot(cotangent, self.problem.push(vector, x))
        return sparse_dot(vector, self.problem.pull(cotangent, x))

    def cotangent(self, bound: Array, usable: Array, moved: Array) -> Array:
        """Random signs, weighted by how well each output was measured.

        No output weighs more than the typical live one: a dead output has no noise, and a lucky
        one seems to have none, and either would otherwise take all the weight.
        """
        typical = typical_bound(bound, usable & moved) or typical_bound(bound, usable) or 1.0
        weights = np.fmax(bound, typical)
        np.divide(typical, weights, out=weights)
        if not usable.all():
            weights[~usable] = 0
        weights *= signed_weights(self.rng, weights.size)
        return weights.astype(self.problem.outputs.dtype, copy=False)

    def random_direction(self, moving: Array, unit: float = 1.0) -> Direction:
        weights = signed_weights(self.rng, moving.size) * moving
        return self.scales.along(weights, self.scales.even, unit)

    def entry_direction(self, entry: int, like: Direction | None = None) -> Direction:
        """One entry alone; with `like`, at the step size that it had in that direction."""
        direction = self.scales.along_entry(entry)
        if like is None or like.entry is not None:
            return direction
        unit = abs(float(like.vector[entry])) * like.unit
        return replace(direction, unit=2.0 ** round(np.log2(unit)))


def typical_bound(bound: Array, among: Array, quantile: float = 0.5) -> float:
    sample = thinned(bound)[thinned(among)]
    if sample.size < 64:
        sample = thinned(bound[among])
    return float(np.sort(sample)[int(quantile * sample.size)]) if sample.size else 0.0


def sparse_dot(weights: Array, values: Array) -> float:
    """A dot product that ignores non-finite values where the weight is zero."""
    total = dot(weights, values)
    return total if np.isfinite(total) else dot(weights, np.where(weights != 0, values, 0))


def projection(cotangent: Array, base: Array) -> Callable[[Array], float]:
    """The weighted sum of how far outputs have moved from `base`."""
    support = np.flatnonzero(cotangent)
    weights, start = cotangent[support], base[support]
    return lambda y: dot(weights, y[support] - start)


def _climb(
    steps: tuple[float, ...],
    change: Callable[..., Array],
    level: Array,
    quantum: float = 0.0,
    room: Array | None = None,
) -> Ladder:
    room = np.empty((2, len(steps), level.size), level.dtype) if room is None else room
    up, down = room[:, : len(steps)]
    for row, step in enumerate(steps):
        change(step, up[row])
        change(-step, down[row])
    return Ladder(steps, up, down, level, quantum)
