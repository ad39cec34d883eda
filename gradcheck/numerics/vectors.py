"""Points, tangents and gradients in the space of all inputs, handled one tensor at a time.

The inputs of a model are all its weights, so one array of them would be as large as the model, and
twice that in float64. A `Vector` instead makes each tensor's part when it is asked for: a point
from the user's own array, and a random tangent from its seed. A gradient is a stream of `Parts`,
each of which is reduced to a few numbers as it arrives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np

from gradcheck.numerics.layout import Array, Block, Layout, extreme, peak, sparse_dot
from gradcheck.numerics.thresholds import LARGEST_KEPT

Parts = Iterator[tuple[Block, Array]]  # some tensors of a gradient, flat, as they are completed


class Vector:
    """A real vector over the tensors of a layout. It is zero outside `blocks`.

    A part is flat and read-only. It is made again each time, unless the whole vector is small.
    """

    def __init__(
        self, layout: Layout, blocks: Iterable[Block], make: Callable[[Block], Array]
    ) -> None:
        self.layout, self.blocks, self._make = layout, list(blocks), make
        self._by_position = {block.position: block for block in self.blocks}
        self._keeps = sum(block.size for block in self.blocks) <= LARGEST_KEPT
        self._keeps |= len(layout.blocks) == 1
        self._kept: dict[int, Array] = {}

    @classmethod
    def of(cls, layout: Layout, parts: Mapping[Block, Array]) -> Vector:
        return cls(layout, parts, parts.__getitem__)

    @classmethod
    def of_arrays(cls, layout: Layout, arrays: Sequence[Array]) -> Vector:
        """From an array for each tensor, in that tensor's own shape and type."""
        return cls(layout, layout.blocks, lambda b: b.flat(arrays[b.position], layout.dtype))

    @classmethod
    def split(cls, layout: Layout, flat: Array) -> Vector:
        return cls(layout, layout.blocks, lambda block: flat[block.span])

    @classmethod
    def ones(cls, layout: Layout) -> Vector:
        return cls(layout, layout.blocks, lambda block: np.ones(block.size, layout.dtype))

    @classmethod
    def one_hot(cls, layout: Layout, entry: int) -> Vector:
        part = np.zeros((block := layout.find(entry)).size, layout.dtype)
        part[entry - block.start] = 1
        return cls.of(layout, {block: part})

    def __contains__(self, block: Block) -> bool:
        return block.position in self._by_position

    def __getitem__(self, block: Block) -> Array:
        """`block` may be that of another layout of the same shapes, such as a reference's."""
        if (position := block.position) in self._kept:
            return self._kept[position]
        if position not in self._by_position:
            return np.zeros(block.size, self.layout.dtype)
        part = self._make(self._by_position[position])
        if self._keeps:
            self._kept[position] = part
        return part

    def entry(self, position: int) -> float:
        block = self.layout.find(position)
        return float(self[block][position - block.start])

    def parts(self, blocks: Iterable[Block] | None = None) -> Parts:
        return ((block, self[block]) for block in (self.blocks if blocks is None else blocks))

    def dot(self, gradient: Parts) -> float:
        """It ignores whatever the gradient holds where this vector is zero."""
        return sum(starmap(lambda block, part: sparse_dot(self[block], part), gradient), 0.0)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(extreme(self[block])) for block in self.blocks)

    @cached_property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max((peak(self[block]) for block in self.blocks), default=0.0)

    def map(self, change: Callable[[Block, Array], Array]) -> Vector:
        """Another vector, with `change(block, part)` for each part."""
        return Vector(self.layout, self.blocks, lambda block: change(block, self[block]))

    def __mul__(self, factor: float) -> Vector:
        return self.map(lambda _, part: part * factor)

    def __add__(self, other: Vector) -> Vector:
        def total(block: Block) -> Array:
            if block in self and block in other:
                return np.asarray(self[block] + other[block])
            return self[block] if block in self else other[block]

        blocks = [*self.blocks, *(block for block in other.blocks if block not in self)]
        return Vector(self.layout, blocks, total)

    def __sub__(self, other: Vector) -> Vector:
        return self + other * -1.0

    def rows(self, which: int | slice) -> Vector:
        """Some of several vectors that are the rows of each part, or else the one itself."""
        return self.map(lambda _, part: part[which] if part.ndim > 1 else part)

    def joined(self) -> Array:
        """As one flat array. That suits outputs and small inputs, and not a model's weights."""
        parts = [self[block] for block in self.layout.blocks]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([*parts, np.zeros(0, self.layout.dtype)])


class LazyArrays(Sequence[Array]):
    """An array for each tensor of a layout, which is made when it is read."""

    def __init__(self, layout: Layout, make: Callable[[Block], Array]) -> None:
        self._blocks, self._make = layout.blocks, make

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, position: Any) -> Any:
        return self._make(self._blocks[position])


class Flags(dict[Block, Array]):
    """Flags over the flat positions of the inputs. A tensor in which none is set has no item."""

    def add(self, block: Block, flags: Array) -> None:
        if flags.any():
            self[block] = self[block] | flags if block in self else flags

    def of(self, block: Block) -> Array:
        return self[block] if block in self else np.zeros(block.size, bool)

    def cover(self, block: Block) -> bool:
        """Whether all of a tensor's entries are flagged."""
        return block in self and bool(self[block].all())

    def union(self, other: Mapping[Block, Array]) -> Flags:
        both = Flags(self)
        for block, flags in other.items():
            both.add(block, flags)
        return both


def undefined(blocks: Iterable[Block]) -> Parts:
    """The gradient where there is none: NaN, which takes no memory."""
    return ((block, np.broadcast_to(np.nan, block.size)) for block in blocks)


def side_by_side(one: Parts, other: Parts) -> Iterator[tuple[Block, Array, Array]]:
    """Pairs two gradients of the same tensors.

    Both come from the outputs back, in nearly the same order, so few parts wait for their partner.
    """
    waiting: dict[Block, Array] = {}
    for block, part in one:
        while block not in waiting:
            waiting.update([next(other)])
        yield block, part, waiting.pop(block)
        del part  # or else it would live on while the next one is computed
