"""A direction to move the input in, and the step sizes along it.

Scales are powers of two and step sizes have few mantissa bits, so `x + step_size * tangent` is
exact, and the move itself adds no rounding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import (
    EPS32,
    Array,
    peak,
)
from gradcheck.numerics.vectors import Vector

StepSizes = tuple[float, ...]  # from coarse to fine


class Effort(IntEnum):
    """How many step sizes a slope is measured with."""

    SINGLE = 0  # one central difference, which resolves a slope only in float64
    QUICK = 1  # four
    SPARSE = 2  # a dozen, over the useful range
    FULL = 3  # every scale, from well above the input's own down to its ulp


def power_of_two(value: float) -> float:
    return math.ldexp(1.0, math.frexp(value)[1] - 1)


def powers_of_two(values: Array) -> Array:
    """Rounds each magnitude down to a power of two by clearing its sign and mantissa."""
    kind, mask = (np.uint32, 0xFF << 23) if values.itemsize == 4 else (np.uint64, 0x7FF << 52)
    bits: Array = values.view(kind)
    return np.asarray((bits & kind(mask)).view(values.dtype))


def equal_weights(slopes: Array, eps: float) -> Array:
    """Magnitudes for a cotangent, under which outputs with these slopes count alike.

    The slope nearest to 1 gets the weight 1, so a large cotangent stays large in the backward pass.
    """
    weights = np.maximum(slopes.min() / slopes, eps**2)
    if not limits.is_half(eps):  # 16 bits would overflow with weights above 1
        weights /= min(float(weights.min()) * max(peak(slopes), 1.0), 1.0)
    return powers_of_two(weights)


@dataclass(frozen=True)
class Direction:
    """A tangent, with the range of step sizes that make sense along it."""

    tangent: Vector
    unit: float  # moves the input by about its natural scale
    own: float  # moves the input by about its own magnitude
    top: float  # the largest step size that is worth taking
    entry: int | None = None  # set if the vector is one-hot

    def smallest_step_size(self, eps: float) -> float:
        """Moves the input by its ulp. All other step sizes are multiples of it."""
        return self.own * eps

    def step_sizes(self, effort: Effort, eps: float) -> StepSizes:
        """From coarse to fine."""
        single = eps >= EPS32
        if effort == Effort.SINGLE:
            return self.at([limits.SINGLE_EXPONENT], eps)
        if effort == Effort.QUICK:
            return self.at(limits.QUICK_EXPONENTS_32 if single else limits.QUICK_EXPONENTS_64, eps)
        if effort == Effort.SPARSE:
            return self.at(
                limits.SPARSE_EXPONENTS_32 if single else limits.SPARSE_EXPONENTS_64, eps
            )
        smallest, dense = self.smallest_step_size(eps), 2.0**-limits.DENSE_OCTAVES
        step_sizes, step_size = [], max(self.top, smallest / dense)
        while step_size >= smallest:
            step_sizes.append(step_size)
            near_own = self.own * dense < step_size <= self.own * 4
            step_size /= (
                2 if near_own or step_size > self.top * dense or step_size <= 8 * smallest else 4
            )
        return self._snapped(step_sizes, eps)

    def at(self, exponents: Iterable[int], eps: float) -> tuple[float, ...]:
        """The step sizes `unit * 2**exponent`, all raised if the third would be lost in an ulp."""
        powers = [2.0**exponent for exponent in exponents]
        unit = max(self.unit, 4 * self.smallest_step_size(eps) / powers[:3][-1])
        return self._snapped([unit * power for power in powers], eps)

    def _snapped(self, step_sizes: list[float], eps: float) -> tuple[float, ...]:
        """Makes them uneven, and then multiples of the smallest step size."""
        smallest, mantissas = self.smallest_step_size(eps), limits.MANTISSAS
        uneven = (
            step_size * mantissas[k % len(mantissas)] for k, step_size in enumerate(step_sizes)
        )
        return tuple(sorted({max(round(s / smallest), 1) * smallest for s in uneven}, reverse=True))
