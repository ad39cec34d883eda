"""Narrows a failed probe to one output and one input entry."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gradcheck.judge.confirm import Hearing, confirm
from gradcheck.judge.inquiry import Inquiry
from gradcheck.judge.outcome import Obstacle, Outcome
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
        rest = math.sqrt(max(tolerance**2 - first[1] ** 2, (first[1] * limits.EXPLAINS) ** 2))
        second = (whole - first[0], rest) if linear else excess(right)
        if linear is None:
            linear = abs(first[0] + second[0] - whole) < limits.EXPLAINS * abs(whole)
        places, (whole, tolerance) = (
            (left, first)
            if abs(first[0]) >= abs(second[0]) or math.isnan(first[0])
            else (right, second)
        )
    return int(places[0])


def narrow_upstream(inquiry: Inquiry, upstream: Array, direction: Direction, slope: Slope) -> Array:
    """`upstream` on the one output that disagrees most. It costs no finite differences."""
    used = upstream != 0
    terms = np.where(used, upstream * slope.value, 0)
    tolerances = np.where(used, upstream * slope.tolerance(inquiry.allowance), 0)

    def excess(outputs: Array) -> tuple[float, float]:
        claim = inquiry.claims.slope(only(upstream, outputs), direction.vector)
        return claim - float(terms[outputs].sum(dtype=np.float64)), norm(tolerances[outputs])

    guess = int(np.where(used, np.abs(terms), -1).argmax())
    return only(upstream, np.array([_bisect(np.flatnonzero(used), guess, excess)]))


def narrow_direction(
    inquiry: Inquiry, upstream: Array, direction: Direction, effort: Effort
) -> int:
    """The input entry of `direction` whose slope disagrees most, for one weighted sum."""
    used, vector = upstream != 0, direction.vector

    def excess(entries: Array) -> tuple[float, float]:
        part = replace(direction, vector=only(vector, entries))
        slope = inquiry.oracle.slopes(part, effort)
        gap = inquiry.claims.slope(upstream, part.vector) - dot(upstream[used], slope.value[used])
        return gap, norm((upstream * slope.tolerance(inquiry.allowance))[used])

    sizes = np.nan_to_num(np.abs(inquiry.claims.gradient(upstream) * vector), nan=np.inf)
    return _bisect(np.flatnonzero(vector), int(np.where(vector != 0, sizes, -1).argmax()), excess)


def trace(
    inquiry: Inquiry,
    outcome: Outcome,
    upstream: Array,
    direction: Direction,
    slope: Slope,
    effort: Effort,
) -> tuple[Obstacle | None, int]:
    """Follows a disagreement to an entry, and convicts `outcome` if it survives a closer look.

    Returns what stood in the way, if anything did, with that entry.
    """
    narrowed = narrow_upstream(inquiry, upstream, direction, slope)
    output = int(np.abs(narrowed).argmax())
    entry = narrow_direction(inquiry, narrowed, direction, effort)
    single = inquiry.claims.scales.along_entry(entry)
    row = abs(float(narrowed[output] * slope.value[output] / direction.vector[entry]))
    known = inquiry.problem.precision.beside_neighbours * row
    at_entry = confirm(inquiry, narrowed, single, known)
    if at_entry.obstacle:
        return at_entry.obstacle, entry
    shown, together = narrowed, None
    # A bent upstream gradient needs all its entries; a faint fault needs many inputs.
    retry = not at_entry.is_fault and np.count_nonzero(upstream) > 1
    if retry and (wider := confirm(inquiry, upstream, single, known)).is_fault:
        at_entry, shown = wider, upstream
    if not at_entry.is_fault and direction.entry is None:
        together = confirm(inquiry, upstream, direction)
        # A faint fault hides in each entry's noise. Many ties bend a slope with no entry wrong.
        due = together.error * abs(at_entry.numeric)
        if together.is_fault and due > limits.DECISIVE * (at_entry.tolerance + at_entry.slack):
            return Obstacle.KINK, entry
    if (together or at_entry).is_fault:
        _convict(inquiry, outcome, at_entry, together, shown, (entry, output))
    return None, entry


def _convict(
    inquiry: Inquiry,
    outcome: Outcome,
    at_entry: Hearing,
    together: Hearing | None,
    shown: Array,
    at: tuple[int, int],
) -> None:
    fault = at_entry.as_fault(shown, *at)
    outcome.convict(
        inquiry, fault, (at_entry.tolerance + at_entry.slack) / abs(float(shown[at[1]]))
    )
    if together is not None:
        fault.remark = "each entry alone is within noise, but together they are wrong"
        outcome.error, outcome.tolerance = together.error, together.tolerance / together.scale
