"""Finds every wrong entry at once, from a second gradient that a measurement shows to be right.

It also finds a wrong entry that is too faint to show in the sum that a probe measures.
"""

from __future__ import annotations

import numpy as np

from gradcheck import clock
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.locate import narrow_cotangent
from gradcheck.judge.outcome import Outcome
from gradcheck.judge.probe import Trial
from gradcheck.judge.reference import compare_gradients, convict_entry
from gradcheck.judge.remeasure import confirm
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison
from gradcheck.numerics.layout import Array, Block


def is_vouched_for(comparator: Comparator, trial: Trial) -> bool:
    """Whether the second opinion lies where the probe measured the slope."""
    if comparator.claims.forward_mode:
        return False
    other = trial.probe.trial(trial.cotangent, comparator.opinion)
    return other.gap <= max(other.bound, limits.NEGLIGIBLE * trial.gap)


def suspects(
    comparator: Comparator, outcomes: list[Outcome], cotangent: Array, free: Array
) -> dict[Outcome, Comparison]:
    """The tensors that have an entry beyond its allowance, going by the second opinion."""
    found = {}
    for outcome in outcomes:
        span = outcome.block.span
        comparison = compare_gradients(
            comparator, comparator.opinion, cotangent, outcome.block, among=free[span]
        )
        if comparison.disagrees and not _both_are_rounding(comparator, outcome.block):
            found[outcome] = comparison
    return found


def _both_are_rounding(comparator: Comparator, block: Block) -> bool:
    """Of a gradient that is zero, such as a bias's before a batch norm, each keeps its own."""
    if block not in comparator.claims.silent:
        return False
    strengths = comparator.opinion.strengths
    return strengths[block] <= limits.FAINT * max(strengths.values())


def convict(comparator: Comparator, wrong: dict[Outcome, Comparison], cotangent: Array) -> bool:
    """Measures one entry of each tensor, or of many one for all. False if none is wrong."""
    clock.doing("finding the wrong entries")
    worst = max(comparison.largest_error for comparison in wrong.values())
    # The last tensor is nearest to the outputs, where least else has mixed with the fault.
    order = sorted(wrong, key=lambda o: (wrong[o].largest_error >= worst / 2, o.block.start))
    in_a_model = limits.is_a_model(comparator.problem.inputs)
    many = in_a_model or len(wrong) > limits.MOST_MEASURED
    measured = order[-1:] if many else order
    faults = [
        o.fault for o in measured if _is_confirmed(comparator, o, wrong[o], cotangent) and o.fault
    ]
    for outcome in order[:-1] if faults and many else ():
        convict_entry(
            comparator,
            outcome,
            comparator.opinion,
            (faults[0].cotangent, cotangent),
            wrong[outcome],
        )
    return bool(faults)


def _is_confirmed(
    comparator: Comparator, outcome: Outcome, found: Comparison, cotangent: Array
) -> bool:
    entry = outcome.block.start + found.entry
    direction, column = (
        comparator.problem.scales.along_entry(entry),
        comparator.oracle.column(entry),
    )
    if not (dense := cotangent * column.smooth).any():
        return False
    narrowed = narrow_cotangent(comparator, dense, direction, column)
    # A bent upstream gradient needs all its entries.
    for shown in [narrowed, dense] if np.count_nonzero(dense) > 1 else [dense]:
        if (hearing := confirm(comparator, shown, direction)).is_fault:
            output = int(np.abs(narrowed).argmax())
            fault = hearing.as_fault(shown, entry, output)
            fault.wrong, fault.undecided = found.wrong, found.undecided
            tolerance = (hearing.tolerance + hearing.slack) / abs(float(shown[output]))
            outcome.convict(comparator, fault, tolerance)
            outcome.truth = comparator.opinion
            return True
        if hearing.obstacle:
            break
    return False
