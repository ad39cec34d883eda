"""Tells whether two runs of one derivative differ by more than their rounding.

In a large model, one last place moves some activation across its kink, and the gradient becomes
that of a neighbouring point. Such a gap is told from a fault by moving the point a little: a fault
comes along, and rounding is drawn anew.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, dot, norm


def gaps_beyond_rounding(
    found: Array, expected: Array, exact: Array, blocks: Sequence[Block], eps: float
) -> dict[Block, float]:
    """The tensors that differ, each with the share by which it does. `exact` is in float64."""
    share, gaps = min(limits.rounding_of_a_run(eps), limits.WORST_RESOLUTION), {}
    for block in blocks:
        one, other, wide = (
            np.nan_to_num(a[block.span], posinf=0, neginf=0) for a in (found, expected, exact)
        )
        gap, size = norm(one - other), max(norm(one), norm(other))
        if gap > share * size + limits.NOISE_MARGIN * norm(other - wide):
            gaps[block] = gap / size
    return gaps


def recurs(
    problem: Problem, here: Array, gap: Callable[[Array], Array], blocks: Sequence[Block]
) -> bool:
    """Whether the gap `here` comes back in some tensor at every nearby point.

    One point would not do, as its own rounding can be far larger.
    """
    # Each entry moves by its own low digits, so ties stay, and so do round numbers such as 0 or 6.
    digits = np.modf(np.frexp(np.abs(problem.x))[0] * 2**limits.ROUND_DIGITS)[0]
    size = limits.rounding_of_a_run(problem.precision.eps)
    move = np.nan_to_num(2 * (digits - digits.round()) * size)
    for factor in limits.NEARBY_POINTS:
        there = gap(problem.x * (1 + move * factor))
        pairs = (
            (b, dot(here[b.span], there[b.span]), dot(here[b.span], here[b.span])) for b in blocks
        )
        if not (
            blocks := [b for b, overlap, whole in pairs if not abs(overlap - whole) > whole / 2]
        ):
            return False
    return True
