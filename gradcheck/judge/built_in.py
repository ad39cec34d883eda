"""Finds every wrong entry at once, by comparing autodiff with the VJP of the built-in rules.

The twin can also be differentiated with the framework's own rules alone, which ignore custom rules
and stops. Once a probe has shown that this gradient is right, the two are compared entry by entry.
That costs far less than bisection, and finds a wrong entry that is too faint to show in a sum.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gradcheck import clock
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.judge.narrowing import narrow_cotangent
from gradcheck.judge.outcome import Outcomes
from gradcheck.judge.probe import Trial
from gradcheck.judge.reference import Difference, compare_gradients, fault_against
from gradcheck.judge.remeasure import measure_again
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block
from gradcheck.numerics.vectors import Flags, Vector


def matches_probe(comparator: Comparator, trial: Trial) -> bool:
    """Whether the built-in rules give the slope that a probe measured."""
    if comparator.problem.forward_mode:
        return False
    other = trial.probe.trial(trial.cotangent, comparator.built_in)
    return other.gap <= max(other.bound, limits.NEGLIGIBLE * trial.gap)


def differences(
    comparator: Comparator, blocks: list[Block], cotangent: Array, still: Flags, along: Vector
) -> list[Difference]:
    """The tensors in which autodiff differs from the built-in rules by more than its allowance.

    The same two backward passes give both sides' slopes along the tangent of a probe.
    """
    if comparator.problem.forward_mode:
        return []
    found = compare_gradients(comparator, comparator.built_in, cotangent, blocks, 0.0, still, along)
    differing = [difference for difference in found if difference.sample is not None]
    return [each for each in differing if not _both_are_noise(comparator, each.block)]


def _both_are_noise(comparator: Comparator, block: Block) -> bool:
    """If a gradient is zero, as for a bias before a batch norm, each side has its own noise."""
    if block not in comparator.analytic.zero_gradients:
        return False
    sizes = comparator.built_in.sensitivities
    return sizes[block] <= limits.FAINT * max(sizes.values())


def record_faults(comparator: Comparator, outcomes: Outcomes, differing: list[Difference]) -> bool:
    """Confirms the differences by measuring one entry of each tensor. False if none is confirmed.

    If many tensors differ, one measurement confirms them all.
    """
    clock.doing("finding the wrong entries")
    worst = max(each.comparison.largest_error for each in differing)
    # The last of the worst tensors is nearest to the outputs, where the fault is least diluted.
    order = sorted(
        differing, key=lambda d: (d.comparison.largest_error >= worst / 2, d.block.start)
    )
    many = limits.is_a_model(comparator.problem.inputs) or len(order) > limits.MOST_MEASURED
    measured, inferred = (order[-1:], order[:-1]) if many else (order, [])
    confirmed = []
    for found in measured:
        if fault := _measured_fault(comparator, found):
            outcomes.put(outcomes[found.block].with_fault(fault))
            confirmed.append(fault)
    if not confirmed:
        return False
    for found in inferred:
        fault = fault_against(comparator, comparator.built_in, found, confirmed[0].cotangent)
        outcomes.put(outcomes[found.block].with_fault(fault))
    return True


def _measured_fault(comparator: Comparator, difference: Difference) -> Fault | None:
    """The entry that differs most, if finite differences confirm that autodiff is wrong there."""
    compared, sample = difference.comparison, difference.sample
    assert sample is not None
    entry, cotangent = sample.entries[0], sample.cotangent
    direction = comparator.problem.scales.along_entry(entry)
    column = comparator.numeric.column(entry)
    if not (dense := cotangent * column.smooth).any():
        return None
    narrowed = narrow_cotangent(comparator, dense, direction, column)
    # A rule that is not linear may need the whole cotangent to show.
    for shown in [narrowed, dense] if np.count_nonzero(dense) > 1 else [dense]:
        found = measure_again(comparator, shown, direction)
        if found.is_fault:
            fault = found.as_fault(entry, int(np.abs(narrowed).argmax()))
            fault = replace(fault, wrong=compared.wrong, undecided=compared.undecided)
            return replace(fault, standard=comparator.built_in, sample=sample)
        if found.on_a_kink:
            break
    return None
