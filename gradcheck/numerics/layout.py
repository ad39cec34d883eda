"""Numbers the entries of several tensors, and has the arithmetic for flat arrays of them.

A position is an entry's number among all the inputs, or among all the outputs. An entry of a real
tensor takes one position, and a complex one takes two. The outputs are packed into one flat array.
The inputs never are: `vectors.py` takes them one tensor at a time.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]

EPS32, EPS64 = float(np.finfo(np.float32).eps), float(np.finfo(np.float64).eps)
_RUN, _LONG = 128, 1 << 15
CHUNK = 1 << 15  # entries that are worked on at once, so that temporary arrays stay in the cache


@functools.cache
def epsilon(dtype: Any) -> float:
    """The spacing of `dtype` just above 1."""
    return float(ml_dtypes.finfo(dtype).eps)


def underflow(dtype: Any) -> float:
    """Numbers this small lose their digits in a sum of products, or are flushed to zero."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)


@dataclass(frozen=True)
class Block:
    """One tensor of a layout, with the positions that it takes."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int
    position: int  # its number among the layout's tensors

    def __hash__(self) -> int:
        return self.position

    @functools.cached_property
    def width(self) -> int:
        return 2 if self.dtype.kind == "c" else 1

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape) * self.width

    @functools.cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    @property
    def real_dtype(self) -> np.dtype[Any]:
        return np.finfo(self.dtype).dtype if self.width == 2 else self.dtype

    @property
    def largest(self) -> float:
        """The largest number that its type holds."""
        return float(ml_dtypes.finfo(self.dtype).max)

    def flat(self, array: Array, dtype: np.dtype[Any]) -> Array:
        """As real numbers of that type. The result may share the array's memory."""
        flat = np.ravel(array)
        return (flat.view(self.real_dtype) if self.width == 2 else flat).astype(dtype, copy=False)

    def shaped(self, part: Array) -> Array:
        """The reverse of `flat`: in the tensor's own shape and type."""
        return part.astype(self.real_dtype, copy=False).view(self.dtype).reshape(self.shape)

    def index(self, flat: int) -> tuple[int, ...]:
        """The index within the tensor of a flat position."""
        return tuple(map(int, np.unravel_index((flat - self.start) // self.width, self.shape)))

    def part(self, flat: int) -> str:
        return ("real", "imag")[(flat - self.start) % 2] if self.width == 2 else ""

    def entries(self, flags: Array) -> Array:
        """Turns a flag for each flat position into a flag for each entry of the tensor."""
        return np.reshape(flags[::2] | flags[1::2] if self.width == 2 else flags, self.shape)


class Layout:
    """Several tensors in a row. It also packs them into one real array, and back."""

    def __init__(self, tensors: Iterable[tuple[str, Sequence[int], Any]]) -> None:
        self.blocks: list[Block] = []
        self.size = 0
        for name, shape, dtype in tensors:
            block = Block(name, tuple(shape), np.dtype(dtype), self.size, len(self.blocks))
            self.blocks.append(block)
            self.size += block.size
        wide = any(block.real_dtype.itemsize > 4 for block in self.blocks)
        self.dtype = np.dtype(np.float64 if wide else np.float32)
        self.eps = max((epsilon(block.dtype) for block in self.blocks), default=0.0)

    def pack(self, arrays: Sequence[Array]) -> Array:
        """The result may share memory with `arrays`: treat it as read-only."""
        parts = [b.flat(array, self.dtype) for b, array in zip(self.blocks, arrays, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate([*parts, np.zeros(0, self.dtype)])

    def unpack(self, flat: Array) -> list[Array]:
        return [block.shaped(flat[block.span]) for block in self.blocks]

    def rounded(self, flat: Array) -> Array:
        """`flat` with the values that its tensors' own types can hold."""
        return self.pack(self.unpack(flat))

    def magnitudes(self, flat: Array) -> Array:
        """The size at which each position is rounded. Both parts of a complex entry share one."""
        sizes = np.abs(flat)
        for span in (block.span for block in self.blocks if block.width == 2):
            sizes[span] = np.hypot(sizes[span][::2], sizes[span][1::2]).repeat(2)
        return np.asarray(sizes)

    def find(self, flat: int) -> Block:
        """The tensor that a flat position belongs to."""
        return self.blocks[bisect.bisect(self.blocks, flat, key=lambda block: block.span.stop)]

    def one_hot(self, flat: int, value: float = 1.0) -> Array:
        vector = np.zeros(self.size, self.dtype)
        vector[flat] = value
        return vector


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


def dot(a: Array, b: Array) -> float:
    """A dot product summed in float64. Large float32 ones go in short runs, which is faster."""
    if a.size > _LONG and a.dtype == b.dtype == np.float32:
        whole = a.size // _RUN * _RUN
        runs = np.einsum("ij,ij->i", a[:whole].reshape(-1, _RUN), b[:whole].reshape(-1, _RUN))
        if 1e-25 < np.abs(runs).max() < np.inf:  # else float32 may have lacked the range
            return float(runs.sum(dtype=np.float64)) + dot(a[whole:], b[whole:])
    return float(np.einsum("i,i->", a, b, dtype=np.float64))


def sparse_dot(weights: Array, values: Array) -> float:
    """A dot product that ignores non-finite values where the weight is zero."""
    total = dot(weights, values)
    return total if math.isfinite(total) else dot(weights, np.where(weights != 0, values, 0))


def norm(a: Array) -> float:
    return math.sqrt(dot(a, a))


def distance(a: Array, b: Array) -> float:
    """The norm of `a - b`, with no array of that size."""
    return math.hypot(*(norm(a[span] - b[span]) for span in chunks(a.size)))


def extreme(a: Array) -> float:
    """The largest magnitude, or 0. It may not be finite."""
    if a.size > _LONG and a.dtype.kind == "f":  # two readings cost less than a copy
        return float(np.maximum(a.max(), -a.min()))
    return float(np.abs(a).max(initial=0.0))


def peak(a: Array) -> float:
    """The largest finite magnitude, or 0."""
    if math.isfinite(largest := extreme(a)):
        return largest
    return float(np.max(np.abs(a), initial=0.0, where=np.isfinite(a)))


def finite(a: Array) -> Array:
    """`a` itself if all its entries are finite, and else a copy with zeros for the others."""
    return a if math.isfinite(extreme(a)) else np.where(np.isfinite(a), a, 0)


def thinned(a: Array, count: int = 4096) -> Array:
    """An even sample of a large array. The odd stride avoids locking onto one channel."""
    return a if a.size <= count else a[:: (a.size // count) | 1]


def some_of(flags: Array, count: int, rng: np.random.Generator) -> list[int]:
    """Random positions among the flagged ones. Of very many, only an even sample is listed."""
    stride = (int(np.count_nonzero(flags)) // CHUNK) | 1
    positions = np.flatnonzero(flags[::stride]) * stride
    if positions.size < count:
        positions = np.flatnonzero(flags)
    return list(rng.choice(positions, min(count, positions.size), replace=False).tolist())


def only(vector: Array, kept: Array | slice) -> Array:
    """`vector` with zeros everywhere but at `kept`."""
    out = np.zeros_like(vector)
    out[kept] = vector[kept]
    return out


def is_inexact(array: Array) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def widen(values: Array) -> Array:
    values = np.asarray(values)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
