"""Hands out the VJPs of a problem tensor by tensor, and keeps what fits in order to save runs.

A backward pass is expensive, and a model's gradient is too large to keep. So of a large gradient
only a few numbers stay: its products with tangents, and the entries that were asked for. What is
not kept is computed again, for just the tensors in question. The results are the same either way.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import Array, Block, Layout, finite, norm, peak, sparse_dot, thinned
from gradcheck.numerics.vectors import Parts, Vector

Backward = Callable[[Array, Sequence[Block]], Parts]  # takes a cotangent, and the tensors wanted


class Product(NamedTuple):
    """The dot product of a gradient with a tangent."""

    value: float
    scatter: float  # the size that it would have if its terms had random signs

    @classmethod
    def of(cls, tangent: Array, gradient: Array) -> Product:
        terms = finite(thinned(tangent) * thinned(gradient))
        scatter = norm(terms) * math.sqrt(tangent.size / max(terms.size, 1))
        return cls(sparse_dot(tangent, gradient), scatter)

    @classmethod
    def total(cls, products: Iterable[Product]) -> Product:
        products = list(products)
        return cls(sum(p.value for p in products), math.hypot(*(p.scatter for p in products)))

    def times(self, factor: float) -> Product:
        return Product(self.value * factor, self.scatter * abs(factor))


class Sizes(NamedTuple):
    """How large the entries of one tensor's gradient are."""

    largest: float
    typical: float  # the median of those that are not zero

    @classmethod
    def of(cls, gradient: Array) -> Sizes:
        sample = np.abs(thinned(gradient))
        return cls(
            peak(gradient), float(np.median(sample[sample > 0])) if (sample > 0).any() else 0.0
        )


@dataclass
class _Known:
    """What is kept of one VJP. A tensor goes by its position."""

    parts: dict[int, Array] = field(default_factory=dict)
    entries: dict[tuple[int, ...], tuple[Array, Sizes]] = field(default_factory=dict)
    products: WeakKeyDictionary[Vector, dict[Block, Product]] = field(
        default_factory=WeakKeyDictionary
    )


def room_for_a_gradient(inputs: Layout, outputs: Layout) -> int:
    """A check holds arrays as large as the outputs in any case, and one tensor at a time."""
    alone = inputs.size if len(inputs.blocks) == 1 else 0
    return max(limits.LARGEST_KEPT_GRADIENT, outputs.size, alone)


class Gradients:
    """The VJPs of one backward pass, under any cotangents."""

    def __init__(self, backward: Backward, inputs: Layout, outputs: Layout) -> None:
        self.backward, self._inputs = backward, inputs
        self._known: dict[tuple[Any, ...], _Known] = {}  # the latest last
        self._holding: list[_Known] = []  # those that have parts
        fitting = limits.LARGEST_KEPT // max(inputs.size, outputs.size, 1)
        self._most_holding = min(max(fitting, limits.FEWEST_KEPT_VJPS), limits.MOST_KEPT_VJPS)
        self._room = room_for_a_gradient(inputs, outputs)

    @property
    def keeps_whole(self) -> bool:
        """Whether one backward pass answers all questions about a cotangent."""
        return self._inputs.size <= self._room

    def parts(
        self, cotangent: Array, blocks: Sequence[Block], along: Vector | None = None
    ) -> Parts:
        """The gradients of some tensors. Their products with `along` are noted on the way."""
        known = self._known_of(cotangent)
        for block, part in self._parts(known, cotangent, blocks):
            if along is not None and block in along:
                known.products.setdefault(along, {})[block] = Product.of(along[block], part)
            yield block, part
            del part  # or else it would live on while the next one is computed

    def part(self, cotangent: Array, block: Block) -> Array:
        ((_, part),) = self.parts(cotangent, [block])
        return part

    def products(self, cotangent: Array, tangent: Vector) -> dict[Block, Product]:
        """For each tensor that the tangent moves."""
        found = self._known_of(cotangent).products.setdefault(tangent, {})
        if missing := [block for block in tangent.blocks if block not in found]:
            deque(self.parts(cotangent, missing, along=tangent), maxlen=0)
        return {block: found[block] for block in tangent.blocks}

    def note_products(self, cotangent: Array, tangent: Vector, found: dict[Block, Product]) -> None:
        """Takes the products with a tangent that was made from the gradient itself."""
        self._known_of(cotangent).products[tangent] = found

    def entries(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Sizes]:
        """Some entries of one tensor, and the sizes of all of its entries."""
        known, key = self._known_of(cotangent).entries, tuple(entries)
        if key not in known:
            part = self.part(cotangent, block := self._inputs.find(entries[0]))
            known[key] = part[np.array(entries) - block.start].astype(np.float64), Sizes.of(part)
        return known[key]

    def _known_of(self, cotangent: Array) -> _Known:
        sample = hash(thinned(cotangent).tobytes())
        key = cotangent.dtype, sample, zlib.crc32(np.ascontiguousarray(cotangent).data)
        if key not in self._known and len(self._known) >= limits.MOST_KEPT_VJPS:
            del self._known[next(iter(self._known))]
        self._known[key] = known = self._known.pop(key, None) or _Known()
        return known

    def _parts(self, known: _Known, cotangent: Array, blocks: Sequence[Block]) -> Parts:
        held = dict(known.parts)
        yield from ((block, held[block.position]) for block in blocks if block.position in held)
        if not (missing := [block for block in blocks if block.position not in held]):
            return
        if self.keeps_whole:
            held = {b.position: part for b, part in self.backward(cotangent, self._inputs.blocks)}
            self._hold(known).update(held)
            yield from ((block, held[block.position]) for block in missing)
            return
        kept = self._fitting(missing, self._room - sum(part.size for part in held.values()))
        for block, part in self.backward(cotangent, missing):
            if block in kept:
                self._hold(known)[block.position] = part
            yield block, part
            del part

    def _fitting(self, blocks: list[Block], room: int) -> set[Block]:
        """All of them, if they fit. Else the smallest ones, which leave room for later requests."""
        if sum(block.size for block in blocks) > room:
            room = min(room, limits.LARGEST_KEPT)
        in_order = sorted(blocks, key=lambda block: block.size)
        totals = itertools.accumulate(block.size for block in in_order)
        return {block for block, total in zip(in_order, totals, strict=True) if total <= room}

    def _hold(self, known: _Known) -> dict[int, Array]:
        """Its table of parts. The oldest such table is emptied to make room."""
        if not known.parts:
            self._holding.append(known)
            if len(self._holding) > self._most_holding:
                self._holding.pop(0).parts.clear()
        return known.parts
