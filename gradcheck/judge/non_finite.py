"""Judges a derivative that is NaN or infinite.

It is a fault wherever the value and both one-sided slopes are finite, as for a norm at zero. It is
excused where the slope itself is infinite, as for a square root at zero, or too large for its type.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.judge.outcome import Obstacle, Outcome, Outcomes
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import EPS32, Array, Block
from gradcheck.numerics.smoothness import has_finite_slopes


def judge_non_finite(
    comparator: Comparator, outcomes: Outcomes, entries: Mapping[Block, Array], outputs: Array
) -> None:
    """`entries` and `outputs` flag the inputs and outputs between which autodiff is not finite.

    One infinite slope excuses all of them: zero times infinity spreads NaN far from where it arose.
    """
    scales, rng = comparator.problem.scales, comparator.rng
    if not (affected := [block for block in outcomes if block in entries and entries[block].any()]):
        return
    move = scales.random(rng, affected, still={block: ~entries[block] for block in affected})
    excused = not _slopes_are_finite(comparator, scales.along(move))
    for number, block in enumerate(affected):
        if excused:
            outcomes.put(outcomes[block].with_non_finite(Obstacle.KINK))
        elif number >= limits.MOST_MEASURED_NON_FINITE and outcomes.faults:
            outcomes.put(replace(outcomes[block], suspect=True))
        else:
            outcomes.put(_first_entry(comparator, outcomes[block], entries[block], outputs))


def _slopes_are_finite(comparator: Comparator, direction: Direction) -> bool:
    """If nothing changes along `direction`, all entries are moved: a jump may need several."""
    function, scales = comparator.numeric.function, comparator.problem.scales
    in_float32 = function.eps >= EPS32
    exponents = limits.ONE_SIDED_EXPONENTS_32 if in_float32 else limits.ONE_SIDED_EXPONENTS_64
    for along in (direction, scales.along(scales.random(comparator.rng))):
        sizes = np.array(along.at(exponents, function.eps))
        changes = function.changes(along.tangent, [s * sign for s in sizes for sign in (1, -1)])
        for side in (changes[::2], changes[1::2]):
            if not has_finite_slopes(side, sizes, function.magnitudes, function.eps).all():
                return False
        if changes.any():
            break
    return True


def _first_entry(
    comparator: Comparator, outcome: Outcome, entries: Array, outputs: Array
) -> Outcome:
    """Judges one tensor by the first of its flagged entries."""
    derivative, problem = comparator.analytic, comparator.problem
    entry = outcome.block.start + int(entries.argmax())
    direction = problem.scales.along_entry(entry)
    if not _slopes_are_finite(comparator, direction):
        return outcome.with_non_finite(Obstacle.KINK)
    column = comparator.numeric.column(entry)
    output = int(np.where(outputs, np.abs(column.value), -1).argmax())
    numeric, bound = float(column.value[output]), float(column.bound[output])
    if abs(column.value[output]) * limits.OVERFLOW_HEADROOM > outcome.block.largest:
        return outcome.with_non_finite(Obstacle.NON_FINITE)
    one_hot = problem.outputs.one_hot(output)
    for cotangent in (one_hot, comparator.cotangent):
        if not np.isfinite(analytic := derivative.slope(cotangent, direction.tangent)):
            fault = Fault(comparator, entry, output, analytic, numeric, bound, one_hot, bound)
            wrong = None if problem.forward_mode else entries
            return outcome.with_fault(replace(fault, wrong=wrong))
    return outcome.with_non_finite(Obstacle.NON_FINITE)
