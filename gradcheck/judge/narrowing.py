"""Narrows a failed probe down to one output and one input entry, by bisection.

A probe only shows that a sum over many entries is wrong. A finding names one entry of the
Jacobian, so the cotangent is halved down to one output, and then the tangent down to one entry.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.judge.probe import Probe, Trial
from gradcheck.judge.remeasure import measure_again
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.layout import Array, dot, norm, only
from gradcheck.numerics.vectors import Vector

_ONLY_TOGETHER = "each entry alone is within noise, but together they are wrong"


@dataclass(frozen=True)
class Narrowed:
    """The entry that a disagreement led to. With no fault and no kink, it was noise."""

    entry: int
    fault: Fault | None = None
    on_a_kink: bool = False


def narrow_to_entry(failed: Trial) -> Narrowed:
    """Follows a disagreement to one entry, and measures that entry again."""
    probe, cotangent = failed.probe, failed.cotangent
    comparator, direction = probe.comparator, probe.direction
    narrowed = narrow_cotangent(comparator, cotangent, direction, probe.slope)
    output, entry = int(np.abs(narrowed).argmax()), _narrow_tangent(probe, narrowed)
    single = comparator.problem.scales.along_entry(entry)
    row = abs(float(narrowed[output] * probe.slope.value[output] / direction.tangent.entry(entry)))
    known = comparator.problem.precision.beside_neighbours * row
    alone = measure_again(comparator, narrowed, single, known)
    if alone.on_a_kink:
        return Narrowed(entry, on_a_kink=True)
    if alone.is_fault:
        return Narrowed(entry, alone.as_fault(entry, output))
    if np.count_nonzero(cotangent) > 1:  # a rule that is not linear may need the whole cotangent
        wider = measure_again(comparator, cotangent, single, known)
        if wider.is_fault:
            return Narrowed(entry, wider.as_fault(entry, output))
    if direction.entry is not None:
        return Narrowed(entry)
    together = measure_again(comparator, cotangent, direction)  # a faint fault needs many entries
    if not together.is_fault:
        return Narrowed(entry)
    # An error of this size would have shown in the entry alone. So no entry is wrong, and the sum
    # differs because the direction crosses many ties.
    if together.error * abs(alone.numeric) > limits.DECISIVE * alone.allowed:
        return Narrowed(entry, on_a_kink=True)
    overall = together.error, together.tolerance / together.scale
    fault = replace(alone.as_fault(entry, output), remark=_ONLY_TOGETHER, overall=overall)
    return Narrowed(entry, fault)


def narrow_cotangent(
    comparator: Comparator, cotangent: Array, direction: Direction, slope: Slope
) -> Array:
    """`cotangent`, on just the output that disagrees most. It costs only backward passes."""
    used = cotangent != 0
    terms = np.where(used, cotangent * slope.value, 0)
    tolerances = np.where(used, cotangent * slope.tolerance(comparator.allowance), 0)

    def gap_of(outputs: Array) -> tuple[float, float]:
        analytic = comparator.analytic.slope(only(cotangent, outputs), direction.tangent)
        return analytic - float(terms[outputs].sum(dtype=np.float64)), norm(tolerances[outputs])

    guess = int(np.where(used, np.abs(terms), -1).argmax())
    return only(cotangent, np.array([_bisect(np.flatnonzero(used), guess, gap_of)]))


def _narrow_tangent(probe: Probe, cotangent: Array) -> int:
    """The entry whose slope disagrees most, in a probe of one tensor and under one cotangent."""
    comparator, (block,), used = probe.comparator, probe.blocks, cotangent != 0
    inputs, tangent = comparator.problem.inputs, probe.direction.tangent[block]

    def gap_of(places: Array) -> tuple[float, float]:
        part = replace(probe.direction, tangent=Vector.of(inputs, {block: only(tangent, places)}))
        slope = comparator.numeric.slopes(part, probe.effort)
        analytic = comparator.analytic.slope(cotangent, part.tangent)
        tolerance = norm((cotangent * slope.tolerance(comparator.allowance))[used])
        return analytic - dot(cotangent[used], slope.value[used]), tolerance

    gradient = comparator.analytic.gradients.part(cotangent, block)
    guess = int(
        np.where(tangent != 0, np.nan_to_num(abs(gradient * tangent), nan=np.inf), -1).argmax()
    )
    del gradient  # each run of the bisection needs its room
    return block.start + _bisect(np.flatnonzero(tangent), guess, gap_of)


def _bisect(positions: Array, guess: int, gap_of: Callable[[Array], tuple[float, float]]) -> int:
    """The position that disagrees most. `gap_of(positions)` is their summed gap and its tolerance.

    Most faults spoil most entries, so the `guess`, which is the largest entry, is tried first.
    """

    def severity(gap: float, tolerance: float) -> float:
        return math.inf if math.isnan(gap) else abs(gap) / max(tolerance, np.finfo(float).tiny)

    if len(positions) == 1 or severity(*gap_of(np.array([guess]))) > limits.DECISIVE:
        return guess
    (whole, tolerance), linear = gap_of(positions), None
    while len(positions) > 1:
        left, right = np.array_split(positions, 2)
        first = gap_of(left)
        if linear:  # the gaps of the halves add up, so the second half needs no run
            rest = max(tolerance**2 - first[1] ** 2, (first[1] * limits.NEGLIGIBLE) ** 2)
            second = whole - first[0], math.sqrt(rest)
        else:
            second = gap_of(right)
        if linear is None:
            linear = abs(first[0] + second[0] - whole) < limits.NEGLIGIBLE * abs(whole)
        if abs(first[0]) >= abs(second[0]) or math.isnan(first[0]):
            positions, (whole, tolerance) = left, first
        else:
            positions, (whole, tolerance) = right, second
    return int(positions[0])
