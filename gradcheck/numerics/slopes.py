"""Reads a slope and its error bound, for each output, from a ladder of differences.

Three neighbouring steps make a window. Richardson extrapolation of the odd differences gives
the window's slope, and of the even differences half the gap between its one-sided slopes.
What a window cannot explain is noise, and noise seen at one step is assumed at all coarser ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradcheck.numerics.problem import Array

_SAFETY = 3.0  # times the largest noise seen
_VETO = 2.0  # a coarse window must lie within this many bounds of every finer one
_MOST_DRIFT = 4e-4  # as a share of the slope; a faster one shows as noise
_CHUNK = 1 << 15  # outputs read at once: keeps temporaries in cache


@dataclass
class Ladder:
    """Changes of each output (columns) at each step (rows, coarse to fine), both ways."""

    steps: tuple[float, ...]
    up: Array
    down: Array
    level: Array  # magnitude of the outputs themselves
    quantum: float = 0.0  # the step that moves the input by its last place

    def columns(self, which: slice | Array) -> Ladder:
        up, down = self.up[:, which], self.down[:, which]
        return Ladder(self.steps, up, down, self.level[which], self.quantum)


@dataclass
class Slopes:
    value: Array
    bound: Array  # infinite where nothing could be measured
    kink: Array  # on a kink, jump, pole or domain edge
    moved: Array  # the output changed at some step
    jumps: bool = False  # some output has a jump, cusp or pole


@dataclass(frozen=True)
class Stencils:
    """One row for each window, one column for each step."""

    slope: Array
    truncation: Array  # the slope minus its lower-order estimate
    gap: Array


def extrapolation_weights(steps: Array) -> Array:
    """Weights that take values at `steps`, even in the step, to their limit at 0."""
    squares = (steps / steps[0]) ** 2
    return np.array(
        [np.prod([b / (b - a) for b in squares if b != a]) for a in squares], dtype=np.float64
    )


@lru_cache(maxsize=512)
def _stencils(relative_steps: tuple[float, ...]) -> Stencils:
    steps = np.array(relative_steps)
    slope, truncation, gap = np.zeros((3, len(steps) - 2, len(steps)))
    for w in range(len(steps) - 2):
        h = steps[w : w + 3]
        slope[w, w : w + 3] = extrapolation_weights(h) / h
        truncation[w] = slope[w]
        truncation[w, w + 1 : w + 3] -= extrapolation_weights(h[1:]) / h[1:]
        ratio = h / h[2]
        gap[w, w : w + 3] = np.linalg.solve(np.stack([ratio**0, ratio, ratio**3]), [1, 0, 0]) / h
    return Stencils(slope, truncation, gap)


def _suffix(ufunc: np.ufunc, rows: Array) -> Array:
    """Row w of the result combines row w with all finer ones."""
    if rows.shape[1] < 256:
        return np.asarray(ufunc.accumulate(rows[::-1], axis=0)[::-1])
    out = rows.copy()  # `accumulate` is slow on long rows
    for w in reversed(range(len(out) - 1)):
        ufunc(out[w], out[w + 1], out=out[w])
    return out


def _finer_noise(residual: Array) -> Array:
    """For each window, the largest residual of the finer ones; the last few share theirs."""
    if (count := len(residual)) == 2:
        return residual[1:]
    last = count - 1 if count < 6 else count - 3
    return np.asarray(_suffix(np.maximum, residual)[np.minimum(np.arange(count) + 1, last)])


class Windows:
    """Every window's estimate and bound for the outputs of one ladder."""

    def __init__(self, ladder: Ladder, eps: float, grain: Array | float = 0.0) -> None:
        self.ladder = ladder
        dtype, first = ladder.up.dtype, ladder.steps[0]
        stencils = _stencils(tuple(step / first for step in ladder.steps))
        # Work in units of the first step, so that float32 neither overflows nor underflows.
        slope, truncation, gap = (
            (matrix / 2).astype(dtype)
            for matrix in (stencils.slope, stencils.truncation, stencils.gap)
        )
        slope_gain, truncation_gain, self._gap_gain = (
            2 * np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in (slope, truncation, gap)
        )
        odd, even = ladder.up - ladder.down, ladder.up + ladder.down
        outside = None
        if not np.isfinite(odd).all():
            outside = _suffix(np.logical_or, ~(np.isfinite(odd) & np.isfinite(even)))
            odd, even = np.where(outside, 0, odd), np.where(outside, 0, even)
        value, self._gap = slope @ odd, gap @ even
        truncated, gapped = np.abs(truncation @ odd), np.abs(self._gap)
        self._floor = floor = np.abs(odd[2:])
        floor += np.abs(even[2:])
        floor += ladder.level
        floor *= eps / 4
        np.maximum(floor, grain + np.finfo(dtype).tiny * 16, out=floor)
        self._odd_residual = truncated / truncation_gain
        noise = _finer_noise(np.maximum(self._odd_residual, gapped / self._gap_gain))
        bound = np.maximum(noise, floor)
        bound *= _SAFETY * slope_gain
        # Rounding can drift steadily, by up to a last place of the input over the whole window.
        drift = np.minimum(ladder.quantum / np.array(ladder.steps[:-2], dtype), _MOST_DRIFT)
        share = 4 * eps + drift[:, None] if ladder.quantum else 4 * eps
        for term, weight in ((truncated, 2), (gapped, 1.5), (np.abs(value), share)):
            term *= weight
            bound += term
        if outside is not None:
            bound[outside[:-2]] = np.inf
        value /= first
        bound /= first
        self.value, self.bound = value, bound

    def best(self) -> tuple[Array, Array]:
        """The tightest estimate that no finer window contradicts."""
        if len(self.value) == 2 and not self.ladder.quantum:  # the same, in fewer passes
            (value, fine), (bound, fine_bound) = self.value, self.bound
            coarse = (bound <= fine_bound) & (np.abs(value - fine) <= bound + _VETO * fine_bound)
            return np.where(coarse, value, fine), np.where(coarse, bound, fine_bound)
        # Within a few last places of the input, rounding can look like a steady, other slope.
        grainy = 4 * self.ladder.quantum / np.array(self.ladder.steps[2:], self.value.dtype)
        reach = _VETO * self.bound + grainy[:, None] * np.abs(self.value)
        low = _suffix(np.maximum, self.value - reach)
        high = _suffix(np.minimum, self.value + reach)
        trusted = (self.value + self.bound >= low) & (self.value - self.bound <= high)
        bounds = np.where(trusted, self.bound, np.inf)
        chosen = (bounds.argmin(axis=0), np.arange(bounds.shape[1]))
        return self.value[chosen], bounds[chosen]

    def kinks(self, value: Array, bound: Array) -> Array:
        """Outputs that have no derivative at the point itself."""
        return np.asarray(
            np.isinf(bound) | self._one_sided_slopes_differ() | self.singular(value, bound)
        )

    def _one_sided_slopes_differ(self) -> Array:
        gap, size = self._gap, np.abs(self._gap)
        slack = 6 * self._gap_gain * np.maximum(_finer_noise(self._odd_residual), self._floor)
        low, high = _suffix(np.maximum, gap - slack), _suffix(np.minimum, gap + slack)
        lasts = (gap + 0.3 * size >= low) & (gap - 0.3 * size <= high)
        steady = np.abs(np.diff(gap, axis=0)) < 0.15 * size[:-1]
        return np.asarray(
            (steady[1:] & steady[:-1] & (lasts & (size > 2 * slack))[:-2]).any(axis=0)
        )

    def singular(self, value: Array, bound: Array) -> Array:
        """At the finest steps the change follows a power below 1: a jump, cusp or pole."""
        ladder, found = self.ladder, np.zeros(len(value), bool)
        unresolved = bound > np.abs(value) / 8
        log_steps = np.diff(np.log(ladder.steps[-5:]))[:, None]
        for side in (ladder.up, ladder.down):
            power = np.log(side[-4:] / side[-5:-1]) / log_steps
            regular = (power.max(axis=0) < 0.9) & (np.ptp(power, axis=0) < 0.15)
            last = np.abs(side[-1])
            large = last > 2.0**-11 * np.fmax.reduce(np.abs(side), axis=0)
            found |= regular & (last > 256 * self._floor[-1]) & (unresolved | large)
        return found


def read(ladder: Ladder, eps: float, grain: Array | None = None) -> Slopes:
    """The best slope of every output. `grain` is noise known to be there, for each output."""
    size, dtype = ladder.level.size, ladder.up.dtype
    (values, bounds), (kink, moved) = np.empty((2, size), dtype), np.zeros((2, size), bool)
    slopes = Slopes(values, bounds, kink, moved)
    for start in range(0, size, _CHUNK):
        span = slice(start, start + _CHUNK)
        part = ladder.columns(span)
        windows = Windows(part, eps, 0.0 if grain is None else grain[span])
        value, bound = windows.best()
        slopes.value[span], slopes.bound[span] = value, bound
        slopes.moved[span] = ((part.up != 0) | (part.down != 0)).any(axis=0)
        if len(ladder.steps) >= 8:
            slopes.kink[span] = windows.kinks(value, bound)
            slopes.jumps |= bool(kink[span].any() and windows.singular(value, bound).any())
    return slopes
