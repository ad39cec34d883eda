"""Directions to move the input in, and the ladders of steps to take along them.

Units are powers of two and steps have few mantissa bits, so `x + step * vector` is exact.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numerics.problem import Array, Layout, thinned

# Uneven mantissas keep a ladder from resonating with binary rounding or a periodic function.
_MANTISSAS = (1.0, 1.125, 0.9375, 1.0625, 0.875)


def power_of_two(value: float) -> float:
    return math.ldexp(1.0, math.frexp(value)[1] - 1)


def _powers_of_two(values: Array) -> Array:
    """Rounds each magnitude down to a power of two by clearing its sign and mantissa."""
    kind, mask = (np.uint32, 0xFF << 23) if values.itemsize == 4 else (np.uint64, 0x7FF << 52)
    bits: Array = values.view(kind)
    return np.asarray((bits & kind(mask)).view(values.dtype))


def signed_weights(rng: np.random.Generator, size: int) -> Array:
    """Random values of either sign, with four mantissa bits and magnitudes in [0.5, 1)."""
    # Widening a signed byte copies its sign into the top bit; the shift leaves a mantissa.
    noise = rng.bit_generator.random_raw(-(-size // 8)).view(np.int8)[:size].astype(np.int32)
    noise <<= 20
    bits = noise.view(np.uint32)
    bits &= np.uint32(0x80700000)
    bits |= np.uint32(0x3F000000)
    return np.asarray(bits.view(np.float32))


@dataclass(frozen=True)
class Direction:
    """A vector, and the landmarks of the steps that make sense along it."""

    vector: Array
    unit: float  # moves the input by about its natural scale
    own: float  # moves the input by about its own magnitude
    top: float
    quantum: float  # the smallest step; all others are multiples of it
    entry: int | None = None  # set if the vector is one-hot

    def masked(self, keep: Array) -> Direction:
        return replace(self, vector=self.vector * keep)

    def quick_steps(self, eps: float) -> tuple[float, ...]:
        """Three steps for the slope, and a far finer one that exposes noise and aliasing."""
        exponents = (-3, -4, -5, -12) if eps > 1e-10 else (-7, -8, -9, -17)
        unit = max(self.unit, self.quantum * 2.0 ** -exponents[2] * 4)
        return self._snap([unit * 2.0**e for e in exponents])

    def sparse_steps(self, eps: float) -> tuple[float, ...]:
        """A dozen steps that span the useful range."""
        top = min(self.top, self.unit * 2)
        bottom = max(self.quantum, self.unit * (2.0**-17 if eps > 1e-10 else 2.0**-29))
        stride = 2 if eps > 1e-10 else 3
        count = max(int(math.log2(top / bottom)) // stride + 1, 4)
        return self._snap([bottom * 2.0 ** (stride * k) for k in reversed(range(count))])

    def close_steps(self, eps: float) -> tuple[float, ...]:
        """Closely spaced steps from the unit down, of which a caller takes a run."""
        exponents = range(0, -20, -1) if eps > 1e-10 else range(0, -40, -2)
        return tuple(self.unit * 2.0**e * _MANTISSAS[e % len(_MANTISSAS)] for e in exponents)

    def full_steps(self) -> tuple[float, ...]:
        """Every scale from well above the input's own down to its last place."""
        steps, step = [], max(self.top, 64 * self.quantum)
        while step >= self.quantum:
            steps.append(step)
            near_own = self.own * 2.0**-13 < step <= self.own * 4
            dense = near_own or step > self.top * 2.0**-13 or step <= 8 * self.quantum
            step /= 2 if dense else 4 if step < self.own * 2.0**24 else 16
        return self._snap(steps)

    def _snap(self, steps: list[float]) -> tuple[float, ...]:
        uneven = (step * _MANTISSAS[k % len(_MANTISSAS)] for k, step in enumerate(steps))
        snapped = {max(round(step / self.quantum), 1) * self.quantum for step in uneven}
        return tuple(sorted(snapped, reverse=True))


class Scales:
    """The natural scale of every input entry, and directions built from it."""

    def __init__(self, layout: Layout, x: Array) -> None:
        self.layout = layout
        self.movable = np.isfinite(x)
        self.x = x if self.movable.all() else np.where(self.movable, x, 0)
        self.relative = np.empty_like(x)  # follows each entry's size; 0 at zeros
        self.even = np.empty_like(x)  # never below the tensor's typical scale
        for block in layout.blocks:
            values = self.x[block.span]
            typical, shrink = _typical_scale(values)
            self.relative[block.span] = _powers_of_two(values) * shrink
            np.maximum(self.relative[block.span], typical, out=self.even[block.span])
            if not values.any():
                self.relative[block.span] = typical

    def along_entry(self, entry: int) -> Direction:
        dtype = self.layout.find(entry).real_dtype
        size, unit = abs(float(self.x[entry])), float(self.even[entry])
        if size > np.finfo(dtype).tiny * 2.0**30:
            quantum, own = float(np.spacing(dtype.type(size))), power_of_two(size)
        else:
            # Zero has no last place; this stops short of where its square would underflow.
            quantum, own = min(2.0**-40 if dtype.itemsize == 4 else 2.0**-64, unit * 2.0**-20), unit
        top = 16 * max(own, unit, 1.0)
        return Direction(self.layout.one_hot(entry), unit, own, top, quantum, entry)

    def along(self, weights: Array, units: Array, unit: float = 1.0) -> Direction:
        """A dense direction; `weights` have at most four mantissa bits and are 0 where fixed."""
        vector = weights * units
        moved = np.flatnonzero(thinned(vector))
        if not moved.size:
            moved, x, scale = np.flatnonzero(vector)[:4096], self.x, units
        else:
            x, scale = thinned(self.x), thinned(units)
        ratio = max(float(np.max(np.abs(x[moved]) / scale[moved], initial=0.0)), 1.0)
        quantum = power_of_two(ratio) * self.layout.eps * 16
        smallest = float(np.median(scale[moved])) if moved.size else 1.0
        return Direction(vector, unit, 1.0, 16 * max(1.0, 1 / power_of_two(smallest)), quantum)


def _typical_scale(values: Array) -> tuple[float, float]:
    """A tensor's typical scale, and how far an offset makes its magnitudes overstate it."""
    sample = thinned(values).astype(np.float64)
    if not sample.any():
        sample = values[values != 0][:4096].astype(np.float64)
    if not sample.size:
        return 1.0, 1.0
    size = max(_middle(np.abs(sample[sample != 0])), 1e-30)
    spread = 8 * _middle(np.abs(sample - _middle(sample)))
    shrink = power_of_two(min(max(spread / size, 2.0**-9), 1.0)) if spread else 1.0
    return power_of_two(2 * size) * shrink, shrink


def _middle(values: Array) -> float:
    return float(np.partition(values, values.size // 2)[values.size // 2])
