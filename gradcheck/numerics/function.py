"""The interface of anything that finite differences are taken of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradcheck.numerics.layout import Array, Layout
from gradcheck.numerics.thresholds import TINY_JUMP
from gradcheck.numerics.vectors import Vector


class Function(Protocol):
    """A function at one point, which tells how its outputs change when its inputs move."""

    magnitudes: Array  # the size at which each output is rounded
    eps: float  # of the arithmetic that `changes` is done in
    largest_rounding: float  # the share of an output's swing up to which a jump is rounding
    costly: bool  # one run takes so long that no full sweep is made

    @property
    def has_inner_differences(self) -> bool:
        """Whether a part of it is itself a finite difference, which hides that part's kinks."""

    def changes(self, tangent: Vector, step_sizes: Sequence[float]) -> Array:
        """A row for each step size: how far the outputs move. NaN outside the domain.

        Each part of `tangent` may have a row for each step size too.
        """


@dataclass
class RealFunction:
    """A `Function` that simply evaluates a callable at each moved point."""

    evaluate: Callable[[Vector], Array]  # takes the move away from the point
    y: Array
    outputs: Layout
    eps: float
    largest_rounding: float = TINY_JUMP
    costly: bool = False
    has_inner_differences = False

    def __post_init__(self) -> None:
        self.magnitudes = self.outputs.magnitudes(self.y)

    def changes(self, tangent: Vector, step_sizes: Sequence[float]) -> Array:
        rows = np.empty((len(step_sizes), self.y.size), self.y.dtype)
        for number, step_size in enumerate(step_sizes):
            moved = self.evaluate(tangent.rows(number) * float(step_size))
            np.subtract(moved, self.y, out=rows[number])
        return rows
