"""Tells from a sweep of step sizes whether a function has a derivative at the point at all.

It has none on a kink, where the two one-sided slopes differ, nor at a jump, cusp or pole, nor on a
tie, where the slope in one entry depends on how the others move.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Sweep, Windows, finer_noise, with_finer
from gradcheck.numerics.layout import Array, peak
from gradcheck.numerics.vectors import Vector


def is_smooth(
    windows: Windows, value: Array, bound: Array, largest_rounding: float, least_bend: float = 0.0
) -> Array:
    """Flags the outputs that have a derivative at the point, as far as the sweep shows.

    One-sided slopes that differ by less than `least_bend` make no kink.
    """
    if len(windows.sweep.step_sizes) < limits.SHORTEST_SWEEP_FOR_KINKS:
        return np.asarray(np.isfinite(bound))
    singular = _is_singular(windows, value, bound, min(largest_rounding, limits.TINY_JUMP))
    return np.asarray(np.isfinite(bound) & ~_bends(windows, least_bend) & ~singular)


def is_plainly_kinked(sweep: Sweep, largest_rounding: float) -> Array:
    """Flags the outputs that bend or jump alike at the coarsest and the finest step size.

    In float64 those lie so far apart that neither curvature nor noise can do that.
    """
    coarse, fine = (sweep.up[row] + sweep.down[row] for row in (0, -1))
    size, ratio = np.abs(fine), sweep.step_sizes[-1] / sweep.step_sizes[0]
    bends = np.abs(coarse * ratio - fine) < limits.NEGLIGIBLE * size
    bends &= size > limits.JUMP_ULPS * sweep.eps * sweep.magnitudes
    bends &= size > limits.SHARP * np.abs(sweep.up[-1] - sweep.down[-1])
    jumps = np.abs(coarse - fine) < limits.NEGLIGIBLE * size
    jumps &= size > min(largest_rounding, limits.TINY_JUMP) * peak(sweep.magnitudes)
    return np.asarray(bends | jumps)


def _bends(windows: Windows, least: float) -> Array:
    """Flags a kink: the gap between the one-sided slopes stays as the step size shrinks."""
    gap, size = windows.gap, np.abs(windows.gap)
    noise = np.maximum(finer_noise(windows.odd_noise), windows.floor)
    slack = 2 * limits.NOISE_MARGIN * windows.gap_gain * noise
    low, high = with_finer(np.maximum, gap - slack), with_finer(np.minimum, gap + slack)
    leeway = 2 * limits.STEADY * size
    lasts = (gap + leeway >= low) & (gap - leeway <= high) & (size > 2 * slack)
    lasts &= size > least * windows.sweep.step_sizes[0]
    steady = np.abs(np.diff(gap, axis=0)) < limits.STEADY * size[:-1]
    return np.asarray((steady[1:] & steady[:-1] & lasts[:-2]).any(axis=0))


def _is_singular(windows: Windows, value: Array, bound: Array, least_jump: float) -> Array:
    """Flags a jump, cusp or pole: at the finest step sizes h, the change follows hᵖ with p < 1."""
    sweep, found = windows.sweep, np.zeros(len(value), bool)
    unresolved = bound > np.abs(value) / limits.SLOW_CONVERGENCE
    log_ratios = np.diff(np.log(sweep.step_sizes[-5:]))[:, None]
    for side in (sweep.up, sweep.down):
        power = np.log(side[-4:] / side[-5:-1]) / log_ratios
        regular = power.max(axis=0) < limits.SINGULAR_POWER
        regular &= np.ptp(power, axis=0) < limits.STEADY
        last = np.abs(side[-1])
        large = last > least_jump * np.fmax.reduce(np.abs(side), axis=0)
        found |= regular & (last > limits.JUMP_ULPS * windows.floor[-1]) & (unresolved | large)
    return found


def has_finite_slopes(changes: Array, step_sizes: Array, magnitudes: Array, eps: float) -> Array:
    """Flags the outputs whose slope to one side settles, as the step sizes get finer.

    At a pole, a jump or the foot of a root it grows without end.
    """
    slopes, noise = np.abs(changes) / step_sizes[:, None], eps * magnitudes / step_sizes[:, None]
    grows = np.diff(slopes, axis=0) > limits.NEGLIGIBLE * slopes[1:] + limits.JUMP_ULPS * noise[1:]
    return np.asarray(np.isfinite(changes[-1]) & ~grows[-1] & ~(grows[-2] & (changes[-1] != 0)))


def is_too_rough(windows: Windows, unit: float) -> bool:
    """Whether the one output changes wildly at every step size, so that its slope means nothing."""
    sweep, step_sizes = windows.sweep, np.array(windows.sweep.step_sizes)
    near = step_sizes <= max(unit, 2.0**limits.TOP_EXPONENT)  # far out it may grow at will
    swing = max(peak(sweep.up[near]), peak(sweep.down[near]))
    # A constant output may be a sum of terms near 1, whose rounding is no roughness. In 16 bits
    # that much would hide real changes, so the output's own size counts there.
    size = float(sweep.magnitudes[0]) if limits.is_half(sweep.eps) else min(unit, 1)
    if swing <= limits.rounding_of_a_run(sweep.eps) * size:
        return False
    value, bound = (float(a[0]) for a in windows.best())
    calm = windows.bound[:, 0] * step_sizes[2:] <= limits.ROUGH * max(
        swing, float(sweep.magnitudes[0])
    )
    return bound > abs(value) / 2 and not (windows.bound[calm, 0] <= bound).any()


def slopes_add(
    change: Callable[[Vector, list[float]], Array],
    tangent: Vector,
    others: Iterable[Vector],
    step_size: float,
    threshold: float,
) -> bool:
    """Whether the slope along `tangent` stays the same while the input moves along `others` too.

    At a tie it need not: the median of (1, 1, 1) has slope 0 in every entry, from both sides.
    """

    def excess(other: Vector, step_sizes: list[float], alone: Array) -> Array:
        """How much more `tangent` changes the output if `other` moves too than on its own."""
        return np.asarray(change(other + tangent, step_sizes) - change(other, step_sizes) - alone)

    @functools.cache
    def alone_at(step_size: float) -> Array:
        return change(tangent, [step_size])

    def stays(other: Vector, step_size: float, first: float) -> bool:
        """Whether that excess recurs at other step sizes, in the way of a kink or of a jump.

        Curvature would grow with the step size, and noise would shrink at random.
        """
        steady = np.ones(2, bool)  # as a kink, and as a jump
        for factor in limits.TIE_FACTORS:
            rest = excess(other, [step_size * factor], alone_at(step_size * factor)) / step_size
            steady &= np.abs(rest / [factor, 1] - first) < 2 * limits.STEADY * abs(first)
            if not steady.any():
                return False
        return True

    alone = change(tangent, both := [step_size, -step_size])
    for other in others:
        excesses = zip(both, excess(other, both, alone) / both, strict=True)
        if any(abs(first) > threshold and stays(other, t, first) for t, first in excesses):
            return False
    return True
