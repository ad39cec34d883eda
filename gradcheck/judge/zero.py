"""When a gradient that no comparison has resolved counts as zero."""

from __future__ import annotations

from gradcheck.judge.inquiry import Inquiry
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, peak


def is_zero(inquiry: Inquiry, outcome: Outcome) -> bool:
    """Whether autodiff says zero, and so does the slope at a scale small beside the rest."""
    return outcome.block in inquiry.claims.silent and _has_no_slope(inquiry, outcome)


def is_negligible(inquiry: Inquiry, outcome: Outcome) -> bool:
    """The same of a gradient that is not zero, yet too faint for any step to show."""
    claims, eps = inquiry.claims, inquiry.problem.precision.eps
    alone = limits.ZERO_ALONE * claims.scales.of[outcome.block].typical * peak(claims.opening)
    share = max(limits.places_of_a_run(eps), limits.FAINT)
    faint = claims.strengths[outcome.block] <= share * max(_strongest(inquiry), alone)
    return faint and (not outcome.surely_moves or eps >= EPS32) and _has_no_slope(inquiry, outcome)


def _strongest(inquiry: Inquiry) -> float:
    claims = inquiry.claims
    return max((s for b, s in claims.strengths.items() if b not in claims.silent), default=0.0)


def _has_no_slope(inquiry: Inquiry, outcome: Outcome) -> bool:
    eps = inquiry.oracle.function.eps
    # Differences in 16 bits cannot tell a flat point from a steep slope that soon levels off.
    swing = 0.0 if limits.is_half(eps) else outcome.swing
    beside = max(_strongest(inquiry) / (peak(inquiry.claims.opening) or 1.0), swing)
    alone = limits.ZERO_ALONE * inquiry.claims.scales.of[outcome.block].typical
    alone = 0.0 if outcome.surely_moves and eps < EPS32 else alone
    return outcome.largest_slope <= max(limits.WORST_RESOLUTION * beside, alone)
