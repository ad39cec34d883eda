"""Measures one disagreement again, with every safeguard, before it may be called a fault.

A first comparison is cheap, and may be wrong about its own error. So the slope is measured again
with a sweep of step sizes. If the gap remains, the derivative's rounding is estimated. If it still
remains, the point is tested for a tie. Only a gap that survives all three is a fault.

The last two take dozens of runs. A plain fault, whose gap stays the same beside the point, is
spared them: both rounding and a tie would give another gap there.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import compare
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import EPS32, EPS64, Array, norm, peak
from gradcheck.numerics.vectors import Flags, Vector

_SEVERAL_OUTPUTS = "it shows only with an upstream gradient on several outputs at once"


@dataclass(frozen=True, eq=False)
class Remeasurement:
    """The analytic and the measured slope of one weighted sum of the outputs, in one direction."""

    comparator: Comparator
    cotangent: Array
    analytic: float
    numeric: float
    bound: float  # on the error of `numeric`
    tolerance: float  # the gap that is allowed, apart from `slack`
    slack: float  # what the user's `rtol` and `atol` add
    on_a_kink: bool
    curve: list[tuple[float, float]]  # the central difference at each step size

    @property
    def allowed(self) -> float:
        return self.tolerance + self.slack

    @property
    def scale(self) -> float:
        return max(abs(self.numeric), abs(self.analytic)) or 1.0

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) / self.scale

    @property
    def is_fault(self) -> bool:
        comparison = compare(self.analytic, self.numeric, self.tolerance, self.slack)
        return not self.on_a_kink and comparison.disagrees

    def as_fault(self, entry: int, output: int) -> Fault:
        """As an entry of the Jacobian, and so divided by that output's part of the cotangent."""
        weight = float(self.cotangent[output]) or 1.0
        gaps = ((size, abs((slope - self.analytic) / weight)) for size, slope in self.curve)
        return Fault(
            self.comparator,
            entry,
            output,
            analytic=self.analytic / weight,
            numeric=self.numeric / weight,
            uncertainty=self.bound / abs(weight),
            cotangent=self.cotangent,
            allowed=self.allowed / abs(weight),
            curve=tuple((size, gap) for size, gap in gaps if math.isfinite(gap)),
            remark=_SEVERAL_OUTPUTS if np.count_nonzero(self.cotangent) > 1 else "",
        )


def measure_again(
    comparator: Comparator, cotangent: Array, direction: Direction, known: float = 0.0
) -> Remeasurement:
    """`known` is an error that even a right derivative is known to have here."""
    numeric, tangent = comparator.numeric, direction.tangent
    analytic = comparator.analytic.slope(cotangent, tangent)
    reading = numeric.quick_reading(direction, cotangent)
    reading = reading or numeric.full_reading(direction, cotangent, analytic)
    slope = reading.slope
    value, bound = float(slope.value[0]), float(slope.bound[0])
    tolerance = float(slope.tolerance(comparator.allowance)[0]) + known
    tolerance += comparator.analytic.underflow * tangent.peak
    tolerance += _left_by_a_solver(comparator, cotangent, direction)
    terms = 0.0
    if comparator.slack.atol:
        terms = float(np.abs(cotangent).sum() * sum(np.abs(p).sum() for _, p in tangent.parts()))
    slack, on_a_kink = float(comparator.slack.of(value, terms)), not slope.smooth[0]
    found = Remeasurement(
        comparator, cotangent, analytic, value, bound, tolerance, slack, on_a_kink, reading.curve
    )
    if not math.isfinite(analytic) or not found.is_fault or _is_plain_fault(found, direction):
        return found
    # Below this step size no result inside the function would change, so all would look lost.
    finest = direction.unit * 2.0**limits.SINGLE_EXPONENT
    step_size = reading.step_size and max(reading.step_size, finest)
    tolerance += comparator.problem.rounding_estimate(cotangent, tangent, step_size)
    found = replace(found, tolerance=tolerance)
    if not found.is_fault:
        return found

    def without_gradient() -> Flags:
        parts = comparator.analytic.gradients.parts(cotangent, comparator.problem.inputs.blocks)
        return Flags().union({block: part == 0 for block, part in parts})

    tied = numeric.is_tie(direction, cotangent, reading, analytic, without_gradient)
    return replace(found, on_a_kink=tied and not _is_wrong_despite_the_tie(found, tangent))


def _left_by_a_solver(comparator: Comparator, cotangent: Array, direction: Direction) -> float:
    """The slope that counts as none. One entry gets only its share of that of its tensor."""
    problem = comparator.problem
    if not (share := problem.precision.of_outputs):
        return 0.0
    entries = 1 if direction.entry is None else problem.inputs.find(direction.entry).size
    return share * peak(problem.y) * norm(cotangent) / direction.unit / math.sqrt(entries)


def _built_in_rules_agree(found: Remeasurement, tangent: Vector) -> bool:
    """Whether the function has custom rules, and without them gives the measured slope."""
    comparator = found.comparator
    if comparator.problem.forward_mode or not comparator.problem.has_custom_rules:
        return False
    return abs(comparator.built_in.slope(found.cotangent, tangent) - found.numeric) <= found.allowed


def _is_plain_fault(found: Remeasurement, direction: Direction) -> bool:
    """Whether autodiff is off by as much at a point where every entry has moved a little.

    That move breaks every tie, and makes every op round anew. It cannot show rounding that
    leaves nothing at all of a faint slope, or that lies in a 16-bit constant or an opaque op.
    """
    comparator, cotangent, tangent = found.comparator, found.cotangent, direction.tangent
    problem, gap = comparator.problem, found.analytic - found.numeric
    if problem.precision.eps > EPS64 or problem.precision.constants > EPS32:
        return False
    is_faint = abs(gap) * direction.unit <= limits.FAINT * peak(cotangent)
    if is_faint or not _built_in_rules_agree(found, tangent):
        return False
    size = min(limits.FURTHEST_BESIDE_A_KINK, problem.safe_move)
    beside = comparator.moved(comparator.random_move() * size)
    analytic, right = (d.slope(cotangent, tangent) for d in (beside.analytic, beside.built_in))
    return abs(analytic - right - gap) < limits.STEADY * abs(gap)


def _is_wrong_despite_the_tie(found: Remeasurement, tangent: Vector) -> bool:
    """Other entries may lie on a tie that has nothing to do with this gap, as padding does.

    That is so if the built-in rules give the measured slope here, and autodiff also differs from
    them at a nearby point, where the entries in question lie on no tie.
    """
    comparator, cotangent = found.comparator, found.cotangent
    if not _built_in_rules_agree(found, tangent):
        return False
    nearby = comparator.nearby(among=tangent)
    analytic, right = (d.slope(cotangent, tangent) for d in (nearby.analytic, nearby.built_in))
    return abs(analytic - right) > found.allowed * max(abs(right) / found.scale, 1.0)
