"""When a gradient that no comparison has resolved counts as zero."""

from __future__ import annotations

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, peak


def is_zero(comparator: Comparator, outcome: Outcome) -> bool:
    """Whether autodiff says zero, and so does the slope at a scale small beside the rest."""
    return outcome.block in comparator.claims.silent and _has_no_slope(comparator, outcome)


def is_negligible(comparator: Comparator, outcome: Outcome) -> bool:
    """The same of a gradient that is not zero, yet too faint for any step to show."""
    claims, eps = comparator.claims, comparator.problem.precision.eps
    alone = limits.ZERO_ALONE * claims.scales.of[outcome.block].typical * peak(claims.opening)
    share = max(limits.rounding_of_a_run(eps), limits.FAINT)
    faint = claims.strengths[outcome.block] <= share * max(_strongest(comparator), alone)
    return (
        faint and (not outcome.surely_moves or eps >= EPS32) and _has_no_slope(comparator, outcome)
    )


def _strongest(comparator: Comparator) -> float:
    claims = comparator.claims
    return max((s for b, s in claims.strengths.items() if b not in claims.silent), default=0.0)


def _has_no_slope(comparator: Comparator, outcome: Outcome) -> bool:
    eps = comparator.oracle.function.eps
    # Differences in 16 bits cannot tell a flat point from a steep slope that soon levels off.
    swing = 0.0 if limits.is_half(eps) else outcome.swing
    beside = max(_strongest(comparator) / (peak(comparator.claims.opening) or 1.0), swing)
    alone = limits.ZERO_ALONE * comparator.claims.scales.of[outcome.block].typical
    alone = 0.0 if outcome.surely_moves and eps < EPS32 else alone
    return outcome.largest_slope <= max(limits.WORST_RESOLUTION * beside, alone)
