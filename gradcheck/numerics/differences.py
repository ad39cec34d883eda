"""Reads a slope and a bound on its error from a sweep of step sizes, for each output.

The odd difference f(x + h) - f(x - h) gives the slope. The even one, f(x + h) + f(x - h) - 2f(x),
shows curvature, kinks and noise.

Three neighbouring step sizes make a window. In each, Richardson extrapolation of the odd
differences gives a slope, and of the even ones half the gap between the two one-sided slopes. What
a window cannot explain is noise, and noise at one step size is assumed at all coarser ones too.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.directions import Direction, StepSizes
from gradcheck.numerics.layout import Array


@dataclass
class Slope:
    """A measured slope, with an entry for each output."""

    value: Array
    bound: Array  # on the error of `value`; infinite where nothing could be measured
    smooth: Array  # false on a kink, jump, pole or domain edge
    swing: float = 0.0  # the largest change seen, at step sizes up to the natural scale

    def tolerance(self, allowance: float = 0.0) -> Array:
        """How far a right gradient may lie from it."""
        size = np.abs(self.value)
        margin = np.where(self.bound > size / 2, limits.SLOW_CONVERGENCE, 2.0)
        return np.asarray(margin * self.bound + allowance * size)


@dataclass
class Sweep:
    """The change of each output (columns) at each step size (rows, coarse to fine), both ways."""

    step_sizes: StepSizes
    up: Array
    down: Array
    magnitudes: Array  # magnitude of the outputs themselves
    eps: float
    smallest_step_size: float  # moves the input by its ulp

    @classmethod
    def of(
        cls, rows: Array, step_sizes: StepSizes, magnitudes: Array, eps: float, along: Direction
    ) -> Sweep:
        """`rows` has the change at +h and then at -h, for each step size h."""
        return cls(
            step_sizes, rows[::2], rows[1::2], magnitudes, eps, along.smallest_step_size(eps)
        )

    def columns(self, which: slice) -> Sweep:
        up, down, magnitudes = self.up[:, which], self.down[:, which], self.magnitudes[which]
        return Sweep(self.step_sizes, up, down, magnitudes, self.eps, self.smallest_step_size)

    def central(self, row: int = 0) -> tuple[Array, Array]:
        """One central difference and its bound. Curvature, noise and kinks all widen the bound."""
        odd = self.up[row] - self.down[row]
        bound = np.abs(self.up[row] + self.down[row])
        bound *= limits.GAP_MARGIN
        bound += self.eps * (self.magnitudes + np.abs(odd))
        if not np.isfinite(bound.sum()):
            bound[np.isnan(bound)] = np.inf
            odd[np.isinf(bound)] = 0
        return odd / (2 * self.step_sizes[row]), bound / (2 * self.step_sizes[row])


def extrapolation_weights(step_sizes: Array) -> Array:
    """Weights that give the limit at 0 of an even function, from its values at `step_sizes`."""
    squares = (step_sizes / step_sizes[0]) ** 2
    return np.array([np.prod([b / (b - a) for b in squares if b != a]) for a in squares], float)


@lru_cache(maxsize=512)
def _stencils(relative_step_sizes: tuple[float, ...]) -> Array:
    """Three matrices, each of which turns differences into one number for each window.

    They give the slope, its distance from a lower-order estimate, and the gap between the one-sided
    slopes.
    """
    step_sizes = np.array(relative_step_sizes)
    slope, truncation, gap = stencils = np.zeros((3, len(step_sizes) - 2, len(step_sizes)))
    for w in range(len(step_sizes) - 2):
        h = step_sizes[w : w + 3]
        slope[w, w : w + 3] = extrapolation_weights(h) / h
        truncation[w] = slope[w]
        truncation[w, w + 1 : w + 3] -= extrapolation_weights(h[1:]) / h[1:]
        ratio = h / h[2]
        gap[w, w : w + 3] = np.linalg.solve(np.stack([ratio**0, ratio, ratio**3]), [1, 0, 0]) / h
    return stencils / 2


def with_finer(ufunc: np.ufunc, rows: Array) -> Array:
    """Row w of the result combines row w with all finer ones."""
    if rows.shape[1] <= len(rows):
        return np.asarray(ufunc.accumulate(rows[::-1], axis=0)[::-1])
    out = rows.copy()  # `accumulate` is slow on long rows
    for w in reversed(range(len(out) - 1)):
        ufunc(out[w], out[w + 1], out=out[w])
    return out


def finer_noise(residual: Array) -> Array:
    """For each window, the largest residual of the finer ones; the last three share theirs."""
    count = len(residual)
    last = count - 1 if count < 6 else count - 3
    return np.asarray(with_finer(np.maximum, residual)[np.minimum(np.arange(count) + 1, last)])


class Windows:
    """The slope and the error bound that each window of a sweep gives, for each output."""

    def __init__(self, sweep: Sweep, hidden_noise: Array | float = 0.0) -> None:
        self.sweep, dtype, first = sweep, sweep.up.dtype, sweep.step_sizes[0]
        # Work in units of the first step size, so that float32 neither overflows nor underflows.
        stencils = _stencils(tuple(step_size / first for step_size in sweep.step_sizes))
        slope_gain, truncation_gain, self.gap_gain = (
            2 * np.linalg.norm(stencils, axis=2, keepdims=True)
        ).astype(dtype)
        slope, truncation, gap = stencils.astype(dtype)
        odd, even = sweep.up - sweep.down, sweep.up + sweep.down
        outside = None
        if not np.isfinite(odd).all():
            outside = with_finer(np.logical_or, ~(np.isfinite(odd) & np.isfinite(even)))
            odd, even = np.where(outside, 0, odd), np.where(outside, 0, even)
        value, self.gap = slope @ odd, gap @ even
        truncated, gapped = np.abs(truncation @ odd), np.abs(self.gap)
        rounding = (np.abs(odd[2:]) + np.abs(even[2:]) + sweep.magnitudes) * (sweep.eps / 4)
        self.floor = np.maximum(rounding, hidden_noise + np.finfo(dtype).tiny)
        self.odd_noise = truncated / truncation_gain
        noise = finer_noise(np.maximum(self.odd_noise, gapped / self.gap_gain))
        # Rounding can drift steadily, by up to an ulp of the input over the whole window.
        drift = np.minimum(
            sweep.smallest_step_size / np.array(sweep.step_sizes[:-2]), limits.MOST_DRIFT
        )
        bound = np.maximum(noise, self.floor) * (limits.NOISE_MARGIN * slope_gain)
        bound += limits.TRUNCATION_MARGIN * truncated + limits.GAP_MARGIN * gapped
        bound += np.abs(value) * (4 * sweep.eps + drift[:, None]).astype(dtype)
        if len(sweep.step_sizes) >= limits.SHORTEST_SWEEP_FOR_KINKS:
            # Where the curvature jumps, the error only halves with the step size, and looks small.
            apart = np.abs(np.diff(value, axis=0))
            bound[1:-1] += np.minimum(apart[:-1], 2 * apart[1:]) / 2
        if outside is not None:
            bound[outside[:-2]] = np.inf
        self.value, self.bound = value / first, bound / first

    def best(self) -> tuple[Array, Array]:
        """The tightest estimate that no finer window contradicts, with its bound.

        A coarse window can be smooth and wrong, as when it spans whole periods of a sine.
        """
        # Within a few ulps of the input, rounding can look like a steady, other slope.
        coarseness = 4 * self.sweep.smallest_step_size / np.array(self.sweep.step_sizes[2:])
        reach = limits.VETO * self.bound
        reach += coarseness[:, None].astype(reach.dtype) * np.abs(self.value)
        low = with_finer(np.maximum, self.value - reach)
        high = with_finer(np.minimum, self.value + reach)
        trusted = (self.value + self.bound >= low) & (self.value - self.bound <= high)
        bounds = np.where(trusted, self.bound, np.inf)
        chosen = (bounds.argmin(axis=0), np.arange(bounds.shape[1]))
        return self.value[chosen], bounds[chosen]
