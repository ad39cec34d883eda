"""A derivative that is not finite fails wherever the value and both one-sided slopes are."""

from __future__ import annotations

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Fault, Obstacle, Outcome
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import EPS32, Array
from gradcheck.numerics.smoothness import has_finite_slopes


def judge_non_finite(
    comparator: Comparator, outcomes: list[Outcome], entries: Array, outputs: Array
) -> None:
    """`entries` and `outputs` flag the inputs and outputs between which autodiff broke down.

    One infinite slope excuses all of them: zero times infinity spreads NaN far from where it arose.
    """
    scales, rng = comparator.problem.scales, comparator.rng
    affected = [outcome for outcome in outcomes if entries[outcome.block.span].any()]
    parts = [(o.block, scales.random(rng, o.block, entries[o.block.span]), 1.0) for o in affected]
    excused = bool(parts) and not _slopes_are_finite(comparator, scales.along(parts))
    for number, outcome in enumerate(affected):
        if excused:
            outcome.non_finite = Obstacle.KINK
        elif number >= limits.MOST_MEASURED_NON_FINITE and any(other.fault for other in affected):
            outcome.suspect = True
        else:
            _hear(comparator, outcome, entries[outcome.block.span], outputs)


def _slopes_are_finite(comparator: Comparator, direction: Direction) -> bool:
    """Where nothing changes along it, a jump may still need other entries to move too."""
    function, scales = comparator.oracle.function, comparator.problem.scales
    powers = (
        limits.ONE_SIDED_EXPONENTS_32 if function.eps >= EPS32 else limits.ONE_SIDED_EXPONENTS_64
    )
    everything = ((block, scales.random(comparator.rng, block), 1.0) for block in scales.of)
    for along in (direction, scales.along(everything)):
        step_sizes = np.array(along.at(powers, function.eps))
        changes = function.changes(
            along.tangent, [s * sign for s in step_sizes for sign in (1, -1)]
        )
        sides = (
            has_finite_slopes(changes[k::2], step_sizes, function.magnitudes, function.eps)
            for k in (0, 1)
        )
        if not all(side.all() for side in sides):
            return False
        if changes.any():
            break
    return True


def _hear(comparator: Comparator, outcome: Outcome, entries: Array, outputs: Array) -> None:
    claims, problem = comparator.claims, comparator.problem
    entry = outcome.block.start + int(entries.argmax())
    direction = problem.scales.along_entry(entry)
    if not _slopes_are_finite(comparator, direction):
        outcome.non_finite = Obstacle.KINK
        return
    column = comparator.oracle.column(entry)
    output = int(np.where(outputs, np.abs(column.value), -1).argmax())
    one_hot = problem.outputs.one_hot(output)
    shown = (
        u for u in (one_hot, claims.opening) if not np.isfinite(claims.slope(u, direction.tangent))
    )
    too_large = abs(column.value[output]) * limits.OVERFLOW_HEADROOM > outcome.block.largest
    if too_large or (cotangent := next(shown, None)) is None:
        outcome.non_finite = Obstacle.NON_FINITE
        return
    numeric, bound = float(column.value[output]), float(column.bound[output])
    fault = Fault(
        entry, output, claims.slope(cotangent, direction.tangent), numeric, bound, one_hot
    )
    fault.wrong = None if claims.forward_mode else entries
    outcome.convict(comparator, fault, bound)
