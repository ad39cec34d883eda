"""Puts a constant factor into words, such as "1/4 of the true value, and axis 0 has size 4"."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction

from gradcheck.numerics.layout import Block
from gradcheck.numerics.thresholds import DECISIVE

_MOST_DIGITS, _LARGEST_DENOMINATOR, _MOST_AXES = 9, 12, 4


def name_factor(
    factor: float, precision: float, scatter: float, source: Block, output: Block
) -> str:
    """It looks for an axis whose size explains the factor, and then for a simple fraction.

    `precision` is the factor's bound, and `scatter` how well its samples agree. Both are relative.
    """
    precision = max(precision, 10.0**-_MOST_DIGITS)

    def near(candidate: float) -> bool:
        return abs(candidate / factor - 1) <= precision < abs(candidate - 1) / DECISIVE

    sizes = [(n, f"axis {a} has size {n}") for a, n in enumerate(output.shape)]
    sizes += [(n, f"input axis {a} has size {n}") for a, n in enumerate(source.shape)]
    for whose, extents in (("", output.shape), ("input ", source.shape)):
        for axes in axis_groups(len(extents)):
            count = math.prod(extents[a] for a in axes)
            sizes.append((count, f"{whose}axes {axes} hold {count} entries"))
    for n, fact in sizes:
        if n > 1 and near(1 / n):
            return f"1/{n} of the true value, and {fact} (a mean in place of a sum?)"
        if n > 1 and near(n):
            return f"{n} times the true value, and {fact} (a sum in place of a mean?)"
    for n, fact in sizes:
        # These crowd around 1, where a match within the bound alone is often chance.
        ratios = (n / (n - 1), (n - 1) / n) if n > 2 else ()
        if any(near(ratio) and abs(ratio / factor - 1) <= scatter for ratio in ratios):
            return f"{factor:.6g} times the true value, and {fact} (n in place of n - 1?)"
    simple = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
    if simple and near(float(simple)):
        return f"{simple} {'of' if abs(simple) < 1 else 'times'} the true value"
    digits = min(max(1 - int(math.log10(precision)), 3), _MOST_DIGITS)
    return f"{factor:.{digits}g} times the true value"


def axis_groups(rank: int) -> Iterator[tuple[int, ...]]:
    for count in range(1, min(rank, _MOST_AXES) + 1):
        yield from itertools.combinations(range(rank), count)
