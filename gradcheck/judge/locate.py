"""Narrows a failed probe to one output and one input entry."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Obstacle, Outcome
from gradcheck.judge.remeasure import Hearing, confirm
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Direction, Effort
from gradcheck.numerics.layout import Array, dot, norm, only


def _bisect(places: Array, guess: int, excess: Callable[[Array], tuple[float, float]]) -> int:
    """The place that disagrees most. `excess(places)` is their summed gap, and its tolerance.

    Most faults spoil most entries, so the largest one is tried first.
    """

    def severity(gap: float, tolerance: float) -> float:
        return math.inf if math.isnan(gap) else abs(gap) / max(tolerance, np.finfo(float).tiny)

    if len(places) == 1 or severity(*excess(np.array([guess]))) > limits.DECISIVE:
        return guess
    (whole, tolerance), linear = excess(places), None
    while len(places) > 1:
        left, right = np.array_split(places, 2)
        first = excess(left)
        # A linear claim gives the other half for free.
        rest = math.sqrt(max(tolerance**2 - first[1] ** 2, (first[1] * limits.NEGLIGIBLE) ** 2))
        second = (whole - first[0], rest) if linear else excess(right)
        if linear is None:
            linear = abs(first[0] + second[0] - whole) < limits.NEGLIGIBLE * abs(whole)
        places, (whole, tolerance) = (
            (left, first)
            if abs(first[0]) >= abs(second[0]) or math.isnan(first[0])
            else (right, second)
        )
    return int(places[0])


def narrow_cotangent(
    comparator: Comparator, cotangent: Array, direction: Direction, slope: Slope
) -> Array:
    """`cotangent` on the one output that disagrees most. It costs no finite differences."""
    used = cotangent != 0
    terms = np.where(used, cotangent * slope.value, 0)
    tolerances = np.where(used, cotangent * slope.tolerance(comparator.allowance), 0)

    def excess(outputs: Array) -> tuple[float, float]:
        claim = comparator.claims.slope(only(cotangent, outputs), direction.tangent)
        return claim - float(terms[outputs].sum(dtype=np.float64)), norm(tolerances[outputs])

    guess = int(np.where(used, np.abs(terms), -1).argmax())
    return only(cotangent, np.array([_bisect(np.flatnonzero(used), guess, excess)]))


def narrow_direction(
    comparator: Comparator, cotangent: Array, direction: Direction, effort: Effort
) -> int:
    """The input entry of `direction` whose slope disagrees most, for one weighted sum."""
    used, tangent = cotangent != 0, direction.tangent

    def excess(entries: Array) -> tuple[float, float]:
        part = replace(direction, tangent=only(tangent, entries))
        slope = comparator.oracle.slopes(part, effort)
        gap = comparator.claims.slope(cotangent, part.tangent) - dot(
            cotangent[used], slope.value[used]
        )
        return gap, norm((cotangent * slope.tolerance(comparator.allowance))[used])

    sizes = np.nan_to_num(np.abs(comparator.claims.gradient(cotangent) * tangent), nan=np.inf)
    return _bisect(np.flatnonzero(tangent), int(np.where(tangent != 0, sizes, -1).argmax()), excess)


def trace(
    comparator: Comparator,
    outcome: Outcome,
    cotangent: Array,
    direction: Direction,
    slope: Slope,
    effort: Effort,
) -> tuple[Obstacle | None, int]:
    """Follows a disagreement to an entry, and convicts `outcome` if it survives a closer look.

    Returns what stood in the way, if anything did, with that entry.
    """
    narrowed = narrow_cotangent(comparator, cotangent, direction, slope)
    output = int(np.abs(narrowed).argmax())
    entry = narrow_direction(comparator, narrowed, direction, effort)
    single = comparator.claims.scales.along_entry(entry)
    row = abs(float(narrowed[output] * slope.value[output] / direction.tangent[entry]))
    known = comparator.problem.precision.beside_neighbours * row
    at_entry = confirm(comparator, narrowed, single, known)
    if at_entry.obstacle:
        return at_entry.obstacle, entry
    shown, together = narrowed, None
    # A bent upstream gradient needs all its entries; a faint fault needs many inputs.
    retry = not at_entry.is_fault and np.count_nonzero(cotangent) > 1
    if retry and (wider := confirm(comparator, cotangent, single, known)).is_fault:
        at_entry, shown = wider, cotangent
    if not at_entry.is_fault and direction.entry is None:
        together = confirm(comparator, cotangent, direction)
        # A faint fault hides in each entry's noise. Many ties bend a slope with no entry wrong.
        due = together.error * abs(at_entry.numeric)
        if together.is_fault and due > limits.DECISIVE * (at_entry.tolerance + at_entry.slack):
            return Obstacle.KINK, entry
    if (together or at_entry).is_fault:
        _convict(comparator, outcome, at_entry, together, shown, (entry, output))
    return None, entry


def _convict(
    comparator: Comparator,
    outcome: Outcome,
    at_entry: Hearing,
    together: Hearing | None,
    shown: Array,
    at: tuple[int, int],
) -> None:
    fault = at_entry.as_fault(shown, *at)
    outcome.convict(
        comparator, fault, (at_entry.tolerance + at_entry.slack) / abs(float(shown[at[1]]))
    )
    if together is not None:
        fault.remark = "each entry alone is within noise, but together they are wrong"
        outcome.error, outcome.tolerance = together.error, together.tolerance / together.scale
