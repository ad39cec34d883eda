"""Chooses the directions to move the input in, and the step sizes along them.

A move is measured against each entry's natural scale, so that tiny and huge inputs are treated
alike. Scales are powers of two and step sizes have few mantissa bits, so `x + step_size * tangent`
is exact, and the move itself adds no rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import (
    EPS32,
    Array,
    Block,
    Layout,
    chunks,
    dot,
    extreme,
    finite,
    peak,
    thinned,
    underflow,
)
from gradcheck.numerics.vectors import Flags, Vector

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


def signed_weights(rng: np.random.Generator, size: int, bits: int = 3) -> Array:
    """Random values of either sign, with up to 23 mantissa bits and magnitudes in [0.5, 1)."""
    drawn = rng.bit_generator.random_raw(_draws(size, bits))
    return _weights_of(drawn.view(np.int8 if bits < 8 else np.int32)[:size], bits)


def _draws(size: int, bits: int) -> int:
    """How many 64-bit numbers it takes to draw such weights."""
    return -(-size // (8 if bits < 8 else 2))


def weights_by_value(values: Array, salt: int) -> Array:
    """The same from a hash of each value, so that equal values get equal weights."""
    patterns = (values.astype(np.float64) + 0.0).view(np.uint64)  # the sum turns -0 into 0
    return _weights_of((patterns * np.uint64(salt | 1) >> np.uint64(56)).astype(np.int8), 3)


def _weights_of(integers: Array, bits: int) -> Array:
    # Widening a signed byte copies its sign into the top bit; the shift leaves a mantissa.
    noise = integers.astype(np.int32)
    noise <<= 23 - bits
    pattern = noise.view(np.uint32)
    pattern &= np.uint32(0x807FFFFF)
    pattern |= np.uint32(0x3F000000)
    return np.asarray(pattern.view(np.float32))


def _reserve(rng: np.random.Generator, draws: int) -> Callable[[], np.random.Generator]:
    """Sets the next draws of a stream aside. Each call of the result starts at the first again."""
    bits = rng.bit_generator
    assert isinstance(bits, np.random.PCG64)
    state = bits.state
    bits.advance(draws)

    def again() -> np.random.Generator:
        copy = np.random.PCG64(bits.seed_seq)  # type: ignore[arg-type]
        copy.state = state
        return np.random.Generator(copy)

    return again


def random_vector(layout: Layout, rng: np.random.Generator, bits: int = 3) -> Vector:
    """`signed_weights` for each tensor of a layout."""
    streams = {block: _reserve(rng, _draws(block.size, bits)) for block in layout.blocks}

    def make(block: Block) -> Array:
        return signed_weights(streams[block](), block.size, bits).astype(layout.dtype, copy=False)

    return Vector(layout, layout.blocks, make)


def random_like(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Values of both signs, exact in every float type."""

    def one(array: Array) -> Array:
        real, imaginary = signed_weights(rng, 2 * array.size, 7).reshape(2, *array.shape)
        return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real, array.dtype)

    return [one(array) for array in arrays]


def huge_entries(values: Array) -> Array:
    """Flags constants such as a mask's -1e9, which say nothing of their neighbours' scale."""
    if math.isinf(least := _least_huge(values)):
        return np.zeros(values.shape, bool)
    return np.asarray(np.abs(values) >= least)


def _least_huge(values: Array) -> float:
    if peak(values) < limits.MASK_SIZE:
        return math.inf
    sizes = np.abs(values)
    octaves = np.unique(powers_of_two(np.fmax(sizes[np.isfinite(sizes)], 1).astype(float)))
    gaps = (octaves[1:] >= limits.MASK_GAP * octaves[:-1]) & (octaves[1:] >= limits.MASK_SIZE)
    return float(octaves[1:][gaps][0]) if gaps.any() else math.inf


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


class TensorScale:
    """The natural scale of one tensor's entries: how far each can sensibly move.

    `typical` is that of a usual entry. `shrink` is below 1 if the entries share a large offset.
    """

    def __init__(self, values: Array) -> None:
        # Each of these two is None if it would flag no entry.
        self.non_finite = None if math.isfinite(extreme(values)) else ~np.isfinite(values)
        if self.non_finite is not None:
            values = np.where(self.non_finite, 0, values)
        self.huge = None if math.isinf(least := _least_huge(values)) else np.abs(values) >= least
        ordinary = values if self.huge is None else values[~self.huge]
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

    def units(self, values: Array, relative: bool = False) -> Array:
        """The scale of each of some entries. Unless `relative`, none is below the typical one."""
        own = powers_of_two(values if self.non_finite is None else finite(values))
        if self.shrink != 1:
            own *= self.shrink
        if not relative or self.all_zero:
            np.maximum(own, self.typical, out=own)
        return own


class Scales:
    """The natural scales of all inputs, from which directions are made."""

    def __init__(self, x: Vector) -> None:
        self.layout, self.x = x.layout, x
        self._of: dict[Block, TensorScale] = {}

    def of(self, block: Block) -> TensorScale:
        if block not in self._of:
            self._of[block] = TensorScale(self.x[block])
        return self._of[block]

    def units(self, block: Block) -> Array:
        """The scale of each entry of a tensor."""
        return self.of(block).units(self.x[block])

    @cached_property
    def non_finite(self) -> Flags:
        found = ((block, self.of(block).non_finite) for block in self.layout.blocks)
        return Flags((block, flags) for block, flags in found if flags is not None)

    def sensitivity(self, block: Block, gradient: Array) -> float:
        """How far a function with this gradient moves, when the tensor moves by its own scale."""
        scale, x, sizes = self.of(block), self.x[block], [0.0]
        for span in chunks(block.size):
            units = scale.units(x[span])
            terms = gradient[span] * (units if scale.huge is None else units * ~scale.huge[span])
            if not 0 < (squares := dot(terms, terms)) < math.inf:
                squares = dot(terms := finite(terms), terms)
            # The squares may be out of range.
            sizes.append(math.sqrt(squares) if 0 < squares < math.inf else peak(terms))
        return math.hypot(*sizes)

    def along_entry(self, entry: int) -> Direction:
        """The direction in which one entry moves alone."""
        scale, size = self.of(self.layout.find(entry)), abs(self.x.entry(entry))
        normal = size > float(np.finfo(self.layout.dtype.name).tiny) / EPS32
        unit = max(power_of_two(size) * scale.shrink if normal else 0.0, scale.typical)
        own = power_of_two(size) if normal else min(unit, 1.0) * 2.0**limits.ZERO_EXPONENT
        top = 2.0**limits.TOP_EXPONENT * max(own, unit, 1.0)
        return Direction(Vector.one_hot(self.layout, entry), unit, own, top, entry)

    def along(self, move: Vector, factors: Mapping[Block, float] | None = None) -> Direction:
        """The direction of a move of natural size, with a power of two on each tensor's part."""
        factors, own, smallest = factors or dict.fromkeys(move.blocks, 1.0), 1.0, 1.0
        for block, factor in factors.items():
            scale = self.of(block)
            # The weights have four bits, which the smallest step size must leave room for.
            own, smallest = max(own, 16 / scale.shrink / abs(factor)), min(smallest, scale.typical)

        def scaled(block: Block, part: Array) -> Array:
            part = part if factors[block] == 1 else part * factors[block]
            return part.astype(self.layout.dtype, copy=False)

        return Direction(move.map(scaled), 1.0, own, 2.0**limits.TOP_EXPONENT / smallest)

    def random(
        self,
        rng: np.random.Generator,
        blocks: Iterable[Block] | None = None,
        still: Mapping[Block, Array] | None = None,
        relative: bool = False,
        bits: int = 3,
    ) -> Vector:
        """A random move of natural size, for some tensors or for all.

        The entries that `still` flags do not move. A `relative` move is in proportion to each
        entry, however small that is.
        """
        blocks = self.layout.blocks if blocks is None else blocks
        streams = {block: _reserve(rng, _draws(block.size, bits)) for block in blocks}
        held = self.non_finite.union(still or {})

        def make(block: Block) -> Array:
            scale, x, stream = self.of(block), self.x[block], streams[block]()
            part = np.empty(block.size, self.layout.dtype)
            for span in chunks(block.size):
                weights = signed_weights(stream, span.stop - span.start, bits)
                np.multiply(scale.units(x[span], relative), weights, out=part[span])
            if block in held:
                part[held[block]] = 0
            return part

        return Vector(self.layout, streams, make)


def _middle(values: Array) -> float:
    return float(np.partition(values, values.size // 2)[values.size // 2])
