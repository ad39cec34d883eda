"""Chooses the directions to move the input in, and the step sizes along them.

A move is measured against each entry's natural scale, so that tiny and huge inputs are treated
alike. Scales are powers of two and step sizes have few mantissa bits, so `x + step_size * tangent`
is exact, and the move itself adds no rounding.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import EPS32, Array, Block, Layout, peak, thinned, underflow

StepSizes = tuple[float, ...]  # from coarse to fine
Part = tuple[Block, Array, float]  # `signed_weights` times a tensor's units, and a power of two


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


def signed_weights(rng: np.random.Generator, size: int, bits: int = 3) -> Array:
    """Random values of either sign, with up to 7 mantissa bits and magnitudes in [0.5, 1)."""
    # Widening a signed byte copies its sign into the top bit; the shift leaves a mantissa.
    noise = rng.bit_generator.random_raw(-(-size // 8)).view(np.int8)[:size].astype(np.int32)
    noise <<= 23 - bits
    pattern = noise.view(np.uint32)
    pattern &= np.uint32(0x807FFFFF)
    pattern |= np.uint32(0x3F000000)
    return np.asarray(pattern.view(np.float32))


def random_like(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Values of both signs, exact in every float type."""

    def one(array: Array) -> Array:
        real, imaginary = signed_weights(rng, 2 * array.size, 7).reshape(2, *array.shape)
        return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real, array.dtype)

    return [one(array) for array in arrays]


def huge_entries(values: Array) -> Array:
    """Flags constants such as a mask's -1e9, which say nothing of their neighbours' scale."""
    sizes = np.abs(values)
    if peak(sizes) >= limits.MASK_SIZE:
        octaves = np.unique(powers_of_two(np.fmax(sizes[np.isfinite(sizes)], 1).astype(float)))
        gaps = (octaves[1:] >= limits.MASK_GAP * octaves[:-1]) & (octaves[1:] >= limits.MASK_SIZE)
        if gaps.any():
            return np.asarray(sizes >= octaves[1:][gaps][0])
    return np.zeros(values.shape, bool)


@dataclass(frozen=True)
class Direction:
    """A tangent, with the range of step sizes that make sense along it."""

    tangent: Array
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


class TensorScale:
    """The natural scale of one tensor's entries: how far each can sensibly move.

    `typical` is that of a usual entry. `shrink` is below 1 if the entries share a large offset.
    """

    def __init__(self, values: Array) -> None:
        finite = np.isfinite(values)
        self.values = values if finite.all() else np.where(finite, values, 0)
        self.huge = huge_entries(self.values)
        ordinary = self.values[~self.huge] if self.huge.any() else self.values
        sample = thinned(ordinary).astype(np.float64)
        if not sample.any():
            sample = thinned(ordinary[ordinary != 0]).astype(np.float64)
        self.all_zero, self.typical, self.shrink = not sample.size, 1.0, 1.0
        if sample.size:
            size = max(_middle(np.abs(sample[sample != 0])), underflow(np.float32))
            spread = limits.SPREADS * _middle(np.abs(sample - _middle(sample)))
            if spread:
                self.shrink = power_of_two(min(max(spread / size, 1 / limits.LARGEST_OFFSET), 1))
            self.typical = power_of_two(2 * size) * self.shrink

    def units(self, relative: bool = False) -> Array:
        """Each entry's own scale. Unless `relative`, none is below the tensor's typical one."""
        own = powers_of_two(self.values) * self.values.dtype.type(self.shrink)
        if not relative or self.all_zero:
            np.maximum(own, self.typical, out=own)
        return np.asarray(own)


class Scales:
    """The natural scales of all inputs, from which directions are made."""

    def __init__(self, layout: Layout, x: Array) -> None:
        self.layout, self.x = layout, x
        self.of = {block: TensorScale(x[block.span]) for block in layout.blocks}

    @cached_property
    def units(self) -> Array:
        return np.concatenate([self.x[:0], *(scale.units() for scale in self.of.values())])

    def along_entry(self, entry: int) -> Direction:
        """The direction in which one entry moves alone."""
        scale, size = self.of[self.layout.find(entry)], abs(float(self.x[entry]))
        normal = size > float(np.finfo(self.x.dtype).tiny) / EPS32
        unit = max(power_of_two(size) * scale.shrink if normal else 0.0, scale.typical)
        own = power_of_two(size) if normal else min(unit, 1.0) * 2.0**limits.ZERO_EXPONENT
        top = 2.0**limits.TOP_EXPONENT * max(own, unit, 1.0)
        return Direction(self.layout.one_hot(entry), unit, own, top, entry)

    def along(self, parts: Iterable[Part], out: Array | None = None) -> Direction:
        """A direction in which several tensors move. `out` must be zero outside the parts."""
        tangent = np.zeros(self.x.size, self.x.dtype) if out is None else out
        own, smallest = 1.0, 1.0
        for block, values, factor in parts:
            scale = self.of[block]
            np.multiply(values, factor, out=tangent[block.span], casting="same_kind")
            # The weights have four bits, which the smallest step size must leave room for.
            own, smallest = max(own, 16 / scale.shrink / abs(factor)), min(smallest, scale.typical)
        return Direction(tangent, 1.0, own, 2.0**limits.TOP_EXPONENT / smallest)

    def random(self, rng: np.random.Generator, block: Block, among: Array | None = None) -> Array:
        """A random move of natural size for one tensor, or for the entries flagged in `among`."""
        values = self.of[block].units()
        values *= signed_weights(rng, block.size)
        movable = np.isfinite(self.x[block.span])
        among = movable if among is None else among & movable
        return values if among.all() else np.asarray(values * among)


def _middle(values: Array) -> float:
    return float(np.partition(values, values.size // 2)[values.size // 2])
