"""Random weights for tangents and cotangents, which can be drawn again from their seeds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.layout import (
    Array,
    Block,
    Layout,
)
from gradcheck.numerics.vectors import Vector


def signed_weights(rng: np.random.Generator, size: int, bits: int = 3) -> Array:
    """Random values of either sign, with up to 23 mantissa bits and magnitudes in [0.5, 1)."""
    drawn = rng.bit_generator.random_raw(draws_for(size, bits))
    return _weights_of(drawn.view(np.int8 if bits < 8 else np.int32)[:size], bits)


def draws_for(size: int, bits: int) -> int:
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


def reserve(rng: np.random.Generator, draws: int) -> Callable[[], np.random.Generator]:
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
    streams = {block: reserve(rng, draws_for(block.size, bits)) for block in layout.blocks}

    def make(block: Block) -> Array:
        return signed_weights(streams[block](), block.size, bits).astype(layout.dtype, copy=False)

    return Vector(layout, layout.blocks, make)


def random_like(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Values of both signs, exact in every float type."""

    def one(array: Array) -> Array:
        real, imaginary = signed_weights(rng, 2 * array.size, 7).reshape(2, *array.shape)
        return np.asarray(real + 1j * imaginary if array.dtype.kind == "c" else real, array.dtype)

    return [one(array) for array in arrays]


def standard_normal_like(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    def one(array: Array) -> Array:
        real, imaginary = rng.standard_normal((2, *array.shape))
        values = (real + 1j * imaginary) / np.sqrt(2) if array.dtype.kind == "c" else real
        return np.asarray(values).astype(array.dtype)

    return [one(array) for array in arrays]


def drawn_near(array: Array, rng: np.random.Generator) -> Array:
    """Another input like this one, within its range. Zeros, signs and a large mean stay."""
    if array.dtype.kind == "c":
        return np.asarray(drawn_near(array.real, rng) + 1j * drawn_near(array.imag, rng))
    values = array.astype(np.float64)
    known = values[np.isfinite(values)]
    if not known.size:
        return array
    reach = limits.ALLCLOSE_REACH * np.minimum(np.abs(values), known.std() or np.inf)
    moved = values + reach * rng.uniform(-1, 1, array.shape)
    if known.size > 1:  # one number has no range to keep to
        moved = np.clip(moved, known.min(), known.max())
    return np.where(np.isfinite(values), moved, values).astype(array.dtype)
