"""Decides whether a gradient that no comparison has resolved is simply zero.

A relative error means nothing for a gradient of zero. Such a gradient is right if the measured
slope is tiny beside the slopes of the other tensors, or tiny in absolute terms.
"""

from __future__ import annotations

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, norm, peak


def is_zero(comparator: Comparator, outcome: Outcome) -> bool:
    """Whether autodiff and the measured slope are both zero."""
    zero_gradient = outcome.block in comparator.analytic.zero_gradients
    return zero_gradient and _has_no_slope(comparator, outcome)


def is_negligible(comparator: Comparator, outcome: Outcome) -> bool:
    """The same for a gradient that is not zero, yet too faint for any step size to show."""
    block, eps = outcome.block, comparator.problem.precision.eps
    left_by_a_solver = comparator.problem.precision.of_outputs
    if left_by_a_solver and outcome.slope.at_most <= left_by_a_solver * norm(comparator.problem.y):
        return True
    alone = limits.ZERO_ALONE * comparator.problem.scales.of(block).typical
    beside = max(_largest_sensitivity(comparator), alone * peak(comparator.cotangent))
    share = max(limits.rounding_of_a_run(eps), limits.FAINT)
    faint = comparator.analytic.sensitivities[block] <= share * beside
    seen_in_float64 = outcome.slope.surely_not_zero and eps < EPS32
    return faint and not seen_in_float64 and _has_no_slope(comparator, outcome)


def _largest_sensitivity(comparator: Comparator) -> float:
    analytic = comparator.analytic
    sizes = analytic.sensitivities.items()
    return max((size for b, size in sizes if b not in analytic.zero_gradients), default=0.0)


def _has_no_slope(comparator: Comparator, outcome: Outcome) -> bool:
    eps, slope = comparator.numeric.function.eps, outcome.slope
    # Differences in 16 bits cannot tell a flat point from a steep slope that soon levels off.
    swing = 0.0 if limits.is_half(eps) else slope.swing
    beside = max(_largest_sensitivity(comparator) / (peak(comparator.cotangent) or 1.0), swing)
    alone = limits.ZERO_ALONE * comparator.problem.scales.of(outcome.block).typical
    if slope.surely_not_zero and eps < EPS32:
        alone = 0.0
    return slope.at_most <= max(limits.WORST_RESOLUTION * beside, alone)
