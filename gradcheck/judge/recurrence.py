"""Tells whether a compiled run's gradient differs from the recorded one by more than rounding.

In a large model, one ulp moves some activation across its kink, and the gradient becomes that of a
neighbouring point. To tell such a gap from a fault, the point is moved a little. A fault of the
compiler gives the same gap there, and rounding gives another one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, chunks, distance, dot, finite, norm, peak
from gradcheck.numerics.vectors import Parts, Vector


def gap_beyond_rounding(found: Array, expected: Array, rounding: float, eps: float) -> float:
    """The relative gap between two gradients of one tensor, or 0 if rounding explains it.

    `rounding` is how far `expected` lies from its value in float64.
    """
    found, expected = finite(found), finite(expected)
    gap, size = distance(found, expected), max(norm(found), norm(expected))
    share = min(limits.rounding_of_a_run(eps), limits.WORST_RESOLUTION)
    return gap / size if gap > share * size + limits.NOISE_MARGIN * rounding else 0.0


def stray_entries(found: Array, expected: Array, exact: Array, eps: float) -> Array:
    """Flags the entries in which two gradients differ by more than any entry is rounded.

    A norm would hide a few of them. `exact` is the value of `expected` in float64.
    """
    spans = list(chunks(found.size))
    rounding = max((peak(expected[span] - exact[span]) for span in spans), default=0.0)
    share, stray = (
        max(limits.rounding_of_a_run(eps), limits.WORST_RESOLUTION),
        np.zeros(found.size, bool),
    )
    floor = limits.NOISE_MARGIN * rounding + limits.rounding_of_a_sum(eps) * peak(expected)
    for span in spans:
        stray[span] = np.abs(found[span] - expected[span]) > share * np.abs(expected[span]) + floor
    return stray


def recurs(
    problem: Problem, here: Vector, gap_after: Callable[[Vector, Sequence[Block]], Parts]
) -> bool:
    """Whether the gap `here` comes back, in one of its tensors, after each of a few small moves.

    One point would not do, as its own rounding can be far larger than the gap.
    """
    size, blocks = limits.rounding_of_a_run(problem.precision.eps), here.blocks

    def nudge(_: Block, x: Array) -> Array:
        # Each entry's move follows from its own low digits. So equal entries stay equal, and round
        # numbers such as 0 or 6, which may be thresholds, stay where they are.
        digits = np.modf(np.frexp(np.abs(x))[0] * 2**limits.ROUND_DIGITS)[0]
        return finite(x * (2 * (digits - digits.round()) * size))

    for factor in limits.NEARBY_POINTS:
        there = gap_after(problem.x.map(nudge) * factor, blocks)
        blocks = [block for block, gap in there if _is_alike(here[block], gap)]
        if not blocks:
            return False
    return True


def _is_alike(here: Array, there: Array) -> bool:
    whole = dot(here, here)
    return not abs(dot(here, there) - whole) > whole / 2
