"""The last word on one disagreement: nothing is called a fault until it survives this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.kinks import random_move
from gradcheck.judge.outcome import Fault, Obstacle
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import Array, peak


@dataclass
class Hearing:
    analytic: float
    numeric: float
    bound: float  # of the numerical value
    tolerance: float  # everything that was allowed, except the user's slack
    slack: float
    obstacle: Obstacle | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)  # (step, central difference)

    @property
    def scale(self) -> float:
        return max(abs(self.numeric), abs(self.analytic)) or 1.0

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) / self.scale

    @property
    def is_fault(self) -> bool:
        comparison = compare(self.analytic, self.numeric, self.tolerance, self.slack)
        return self.obstacle is None and comparison.disagrees

    def as_fault(self, cotangent: Array, entry: int, output: int) -> Fault:
        """As a Jacobian entry: per unit of that output's upstream gradient."""
        weight = float(cotangent[output]) or 1.0
        curve = [
            (step_size, abs((slope - self.analytic) / weight)) for step_size, slope in self.curve
        ]
        values = self.analytic / weight, self.numeric / weight, self.bound / abs(weight)
        fault = Fault(entry, output, *values, cotangent, [p for p in curve if math.isfinite(p[1])])
        if np.count_nonzero(cotangent) > 1:
            fault.remark = "it shows only with an upstream gradient on several outputs at once"
        return fault


def confirm(
    comparator: Comparator, cotangent: Array, direction: Direction, known: float = 0.0
) -> Hearing:
    """Measures one slope afresh, and how far off the problem's own arithmetic may be.

    `known` is an error that a right derivative is known to have.
    """
    claims, oracle, tangent = comparator.claims, comparator.oracle, direction.tangent
    analytic = claims.slope(cotangent, tangent)
    reading = oracle.quick_reading(direction, cotangent)
    reading = reading or oracle.full_reading(direction, cotangent, analytic)
    numeric, bound = float(reading.slope.value[0]), float(reading.slope.bound[0])
    tolerance = float(reading.slope.tolerance(comparator.allowance)[0]) + known
    tolerance += claims.underflow * peak(tangent)
    terms = float(np.abs(cotangent).sum() * np.abs(tangent).sum()) if comparator.slack.atol else 0.0
    slack = float(comparator.slack.of(numeric, terms))
    hearing = Hearing(analytic, numeric, bound, tolerance, slack, curve=reading.curve)
    finite = math.isfinite(analytic)
    if not reading.slope.smooth[0]:
        hearing.obstacle = Obstacle.KINK
    if finite and hearing.is_fault:
        # At a finer step, every result would be too coarse to show a change.
        step_size = reading.step_size and max(
            reading.step_size, direction.unit * 2.0**limits.SINGLE_EXPONENT
        )
        hearing.tolerance += comparator.problem.rounding_estimate(cotangent, tangent, step_size)
    if finite and hearing.is_fault:
        gradient = claims.gradient(cotangent)
        tied = oracle.is_tie(direction, cotangent, reading, analytic, gradient)
        if tied and not _outlasts_the_tie(comparator, cotangent, tangent, hearing):
            hearing.obstacle = Obstacle.KINK
    return hearing


def _outlasts_the_tie(
    comparator: Comparator, cotangent: Array, tangent: Array, hearing: Hearing
) -> bool:
    """Whether the second opinion has the measured slope, and autodiff leaves it beside the point
    too. Other entries may lie on a tie that is nothing to this fault, as padding and labels do."""
    problem, allowed = comparator.problem, hearing.tolerance + hearing.slack
    if problem.forward_mode or not problem.has_custom_rules:
        return False
    if not abs(comparator.opinion.slope(cotangent, tangent) - hearing.numeric) <= allowed:
        return False
    # A tie that outlives a move of these entries has the same slope in them on every side.
    beside = comparator.at(
        problem.x + problem.safe_move / 4 * random_move(comparator) * (tangent != 0)
    )
    claim, right = (each.slope(cotangent, tangent) for each in (beside.claims, beside.opinion))
    return abs(claim - right) > allowed * max(abs(right) / hearing.scale, 1.0)
