"""The natural scale of each input entry, and the moves and directions that follow from it.

A move is measured against that scale, so that tiny and huge inputs are treated alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction, power_of_two, powers_of_two
from gradcheck.numerics.layout import (
    EPS32,
    Array,
    Block,
    chunks,
    dot,
    extreme,
    finite,
    peak,
    thinned,
    underflow,
)
from gradcheck.numerics.sampling import draws_for, reserve, signed_weights
from gradcheck.numerics.vectors import Flags, Vector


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
        streams = {block: reserve(rng, draws_for(block.size, bits)) for block in blocks}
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
