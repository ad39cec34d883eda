"""The last word on one disagreement: nothing is called a fault until it survives this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.compare import Slack, compare
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import Array, peak
from gradcheck.numerics.oracles import Differences
from gradcheck.numerics.outcome import Fault, Obstacle


@dataclass(frozen=True)
class Inquiry:
    """The two sides of a gradient check."""

    claims: Claims
    oracle: Differences
    slack: Slack
    rng: np.random.Generator
    pinned: bool = False  # the oracle passes through the very activations that autodiff sees
    witness: Differences | None = None  # the real function, if the oracle blurs a part of it

    @property
    def allowance(self) -> float:
        return limits.allowance(self.claims.problem.eps)

    @property
    def limit(self) -> float:
        """The worst resolution at which a gradient may pass."""
        return limits.worst_resolution(self.claims.problem.eps)

    @property
    def goal(self) -> float:
        return min(limits.GOAL * self.allowance, self.limit)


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

    def as_fault(self, upstream: Array, entry: int, output: int) -> Fault:
        """As a Jacobian entry: per unit of that output's upstream gradient."""
        weight = float(upstream[output]) or 1.0
        curve = [(step, abs((slope - self.analytic) / weight)) for step, slope in self.curve]
        values = self.analytic / weight, self.numeric / weight, self.bound / abs(weight)
        fault = Fault(entry, output, *values, upstream, [p for p in curve if math.isfinite(p[1])])
        if np.count_nonzero(upstream) > 1:
            fault.remark = "it shows only with an upstream gradient on several outputs at once"
        return fault


def confirm(inquiry: Inquiry, upstream: Array, direction: Direction, known: float = 0.0) -> Hearing:
    """Measures one slope afresh, and how far off autodiff's own arithmetic may be.

    `known` is rounding that is known to be in autodiff's value.
    """
    claims, oracle, vector = inquiry.claims, inquiry.oracle, direction.vector
    analytic = claims.slope(upstream, vector)
    reading, witness, direct = oracle.quick_reading(direction, upstream), None, None
    if oracle.function.blurred and inquiry.witness:
        witness = replace(inquiry, oracle=inquiry.witness)
        if reading is None:
            direct = confirm(witness, upstream, direction, known)
            # A faint slope is lost in the real function's rounding, and that excuses nothing.
            blind = direct.tolerance > limits.WORST_RESOLUTION * abs(analytic) > 0
            if direct.is_fault or direct.obstacle or not blind:
                return direct
    elif reading and not oracle.function.costly:  # a ladder is sharper, which a close call needs
        sharp = reading.slope.bound <= limits.SUSPICION * inquiry.allowance * abs(analytic)
        clear = reading.slope.tolerance() * limits.DECISIVE < abs(analytic - reading.slope.value)
        reading = reading if sharp or clear or oracle.function.blurred else None
    reading = reading or oracle.full_reading(direction, upstream, analytic)
    numeric, bound = float(reading.slope.value[0]), float(reading.slope.bound[0])
    tolerance = float(reading.slope.tolerance(inquiry.allowance)[0]) + known
    tolerance += claims.underflow * peak(vector)
    terms = float(np.abs(upstream).sum() * np.abs(vector).sum()) if inquiry.slack.atol else 0.0
    slack = float(inquiry.slack.of(numeric, terms))
    hearing = Hearing(analytic, numeric, bound, tolerance, slack, curve=reading.curve)
    finite, small = math.isfinite(analytic), vector.size <= limits.SMALL_INPUT
    if not reading.slope.smooth[0]:
        hearing.obstacle = Obstacle.KINK
    elif not finite and abs(numeric) * limits.PLACES_OF_A_SUM > np.finfo(vector.dtype).max:
        hearing.obstacle = Obstacle.NON_FINITE
    if finite and hearing.is_fault:
        # Where autodiff has no path at all, the true path's rounding is what must be exceeded.
        hearing.tolerance += float(claims.rounding(upstream, vector, opened=not analytic))
    if finite and hearing.is_fault and (small or not inquiry.pinned):
        hearing.tolerance += claims.scatter(upstream, vector)
    if hearing.is_fault and oracle.is_tie(direction, upstream, reading, claims):
        hearing.obstacle = Obstacle.KINK
    if hearing.is_fault and witness:
        direct = direct or confirm(witness, upstream, direction, known)
        tells = direct.tolerance < abs(analytic - numeric) or not finite
        return direct if tells or (direct.obstacle and small) else hearing
    return hearing
