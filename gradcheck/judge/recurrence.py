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
from gradcheck.numerics.layout import Array, Block, dot, norm


def gaps_beyond_rounding(
    found: Array, expected: Array, exact: Array, blocks: Sequence[Block], eps: float
) -> dict[Block, float]:
    """The tensors in which `found` differs from `expected`, each with the relative gap.

    `exact` is `expected` in float64, and shows how much rounding there is.
    """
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
    problem: Problem, here: Array, gap_at: Callable[[Array], Array], blocks: Sequence[Block]
) -> bool:
    """Whether the gap `here` comes back, in one of these tensors, at every nearby point.

    One point would not do, as its own rounding can be far larger than the gap.
    """
    # Each entry's move follows from its own low digits. So equal entries stay equal, and round
    # numbers such as 0 or 6, which may be thresholds, stay where they are.
    digits = np.modf(np.frexp(np.abs(problem.x))[0] * 2**limits.ROUND_DIGITS)[0]
    size = limits.rounding_of_a_run(problem.precision.eps)
    move = np.nan_to_num(2 * (digits - digits.round()) * size)
    for factor in limits.NEARBY_POINTS:
        there = gap_at(problem.x * (1 + move * factor))
        blocks = [block for block in blocks if _is_alike(here[block.span], there[block.span])]
        if not blocks:
            return False
    return True


def _is_alike(here: Array, there: Array) -> bool:
    whole = dot(here, here)
    return not abs(dot(here, there) - whole) > whole / 2
