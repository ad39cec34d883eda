"""Tells kinks, jumps and ties from smooth change, and real steps from those of rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Windows, finer_noise, with_finer
from gradcheck.numerics.layout import Array, peak


def is_smooth(windows: Windows, value: Array, bound: Array, largest_rounding: float) -> Array:
    """Flags the outputs that have a derivative at the point itself, as far as the steps show."""
    if len(windows.sweep.step_sizes) < limits.SHORTEST_SWEEP_FOR_KINKS:
        return np.asarray(np.isfinite(bound))
    singular = _is_singular(windows, value, bound, min(largest_rounding, limits.TINY_JUMP))
    return np.asarray(np.isfinite(bound) & ~_bends(windows) & ~singular)


def _bends(windows: Windows) -> Array:
    """The gap between the one-sided slopes stays the same at ever finer steps."""
    gap, size = windows.gap, np.abs(windows.gap)
    noise = np.maximum(finer_noise(windows.odd_noise), windows.floor)
    slack = 2 * limits.NOISE_MARGIN * windows.gap_gain * noise
    low, high = with_finer(np.maximum, gap - slack), with_finer(np.minimum, gap + slack)
    leeway = 2 * limits.STEADY * size
    lasts = (gap + leeway >= low) & (gap - leeway <= high) & (size > 2 * slack)
    steady = np.abs(np.diff(gap, axis=0)) < limits.STEADY * size[:-1]
    return np.asarray((steady[1:] & steady[:-1] & lasts[:-2]).any(axis=0))


def _is_singular(windows: Windows, value: Array, bound: Array, least_jump: float) -> Array:
    """At the five finest steps the change follows a power below 1: a jump, cusp or pole."""
    sweep, found = windows.sweep, np.zeros(len(value), bool)
    unresolved = bound > np.abs(value) / limits.SLOW_CONVERGENCE
    log_steps = np.diff(np.log(sweep.step_sizes[-5:]))[:, None]
    for side in (sweep.up, sweep.down):
        power = np.log(side[-4:] / side[-5:-1]) / log_steps
        regular = power.max(axis=0) < limits.SINGULAR_POWER
        regular &= np.ptp(power, axis=0) < limits.STEADY
        last = np.abs(side[-1])
        large = last > least_jump * np.fmax.reduce(np.abs(side), axis=0)
        found |= regular & (last > limits.JUMP_ULPS * windows.floor[-1]) & (unresolved | large)
    return found


def has_finite_slopes(changes: Array, step_sizes: Array, magnitudes: Array, eps: float) -> Array:
    """Flags the outputs whose slope to one side settles, at steps that go from coarse to fine.

    At a pole, a jump or the foot of a root it grows without end.
    """
    slopes, noise = np.abs(changes) / step_sizes[:, None], eps * magnitudes / step_sizes[:, None]
    grows = np.diff(slopes, axis=0) > limits.NEGLIGIBLE * slopes[1:] + limits.JUMP_ULPS * noise[1:]
    return np.asarray(np.isfinite(changes[-1]) & ~grows[-1] & ~(grows[-2] & (changes[-1] != 0)))


def is_too_rough(windows: Windows, unit: float) -> bool:
    """One output changes wildly between all steps, which then give a slope near zero."""
    sweep, step_sizes = windows.sweep, np.array(windows.sweep.step_sizes)
    near = step_sizes <= max(unit, 2.0**limits.TOP_EXPONENT)  # far out it may grow at will
    swing = max(peak(sweep.up[near]), peak(sweep.down[near]))
    # A constant may be what is left of terms near 1, but in 16 bits their rounding is a real swing.
    size = float(sweep.magnitudes[0]) if limits.is_half(sweep.eps) else min(unit, 1)
    if swing <= limits.rounding_of_a_run(sweep.eps) * size:
        return False
    value, bound = (float(a[0]) for a in windows.best())
    calm = windows.bound[:, 0] * step_sizes[2:] <= limits.ROUGH * max(
        swing, float(sweep.magnitudes[0])
    )
    return bound > abs(value) / 2 and not (windows.bound[calm, 0] <= bound).any()


def hidden_noise(
    windows: Windows, change: Callable[[float], Array], largest_rounding: float
) -> Array:
    """The rounding that the finest steps hide, for each output. `change(t)` evaluates a step.

    Below the last place of some inner value a function looks flat, with no noise at all. So does
    a ReLU beside its kink, and so does `floor`. Rounding leaves the flat part by a jump, which a
    kink does not, and by a smaller jump than `floor` does.
    """
    sweep, (value, bound) = windows.sweep, windows.best()
    apart = np.abs(windows.value - value)
    # Whatever the best window vetoes is looked into: it may lie on one tooth of a saw.
    vetoed = np.where(apart > windows.bound + limits.VETO * bound, apart, 0)
    sharpest = np.where(vetoed > 0, windows.bound, np.inf).argmin(axis=0), np.arange(value.size)
    step_sizes = np.array([*sweep.step_sizes, *(-step_size for step_size in sweep.step_sizes)])[
        :, None
    ]
    changes = np.concatenate([sweep.up, sweep.down])
    departure = np.nan_to_num(np.abs(changes - step_sizes * value), nan=0.0, posinf=0.0)
    margin = limits.SLOW_CONVERGENCE
    flat = (sweep.up[-1] == 0) & (sweep.down[-1] == 0) & (np.abs(value) <= bound)
    # One output alone is worth a closer look even if it moves only one way.
    both_ways = sweep.up.any(axis=0) & sweep.down.any(axis=0) | (value.size == 1)
    # The farthest rival may lie beyond a real kink, and dwarf the tooth that vetoes the sharpest.
    rivals = [
        (departure > np.abs(step_sizes) * np.maximum(conflict / margin, limits.VETO * bound))
        & (conflict > 0)
        for conflict in (vetoed.max(axis=0), vetoed[sharpest])
    ]
    suspects = [rival | flat & both_ways & (changes != 0) for rival in rivals]
    # Finer rounding may come first, but the stair that the best window missed is not below it.
    suspects += [
        rival & (np.abs(step_sizes) >= step_sizes[apart.argmin(axis=0), 0]) for rival in rivals
    ]
    left_line = suspects[0] | suspects[1]
    telling = departure > margin * windows.floor[-1]  # else it is allowed for
    most = largest_rounding * np.fmax.reduce(np.abs(changes), axis=0)
    telling &= departure < most
    told = [suspect & telling for suspect in suspects]
    firsts = [
        np.where(each, np.abs(step_sizes), np.inf).argmin(axis=0) for each in told if each.any()
    ]
    onsets = list({first.tobytes(): first for first in firsts}.values())
    if value.size == 1:  # where no coarse window is sharp, a stair still dwarfs all before it
        finer = with_finer(np.maximum, np.maximum(*np.split(departure, 2)))
        abrupt = departure * limits.NEGLIGIBLE > np.tile(np.vstack([finer[1:], finer[-1:]]), (2, 1))
        left_line |= abrupt
        onsets[:0] = sorted(
            np.argwhere((abrupt & telling)[:, 0]), key=lambda k: -departure[k[0], 0]
        )
    for onset in onsets:
        at = onset, np.arange(len(onset))
        doubtful = (left_line & telling)[at]
        for j in np.flatnonzero(doubtful)[:1].tolist():

            def off_line(t: float, j: int = j) -> float:
                return float(change(t)[j]) - float(value[j]) * t

            if _leaves_by_a_jump(
                off_line, float(step_sizes[onset[j], 0]), sweep.smallest_step_size
            ):
                return np.where(doubtful, departure[at] / 4, 0).astype(value.dtype)
    if value.size == 1 and flat[0] and changes.any():
        # A saturated loss grows so fast that its first stair is lost in the rest.
        onset = np.where(changes != 0, np.abs(step_sizes), np.inf).argmin()
        stair = _first_change(change, float(step_sizes[onset, 0]), sweep.smallest_step_size)
        return np.where(stair < most, stair / 4, 0).astype(value.dtype)
    return np.zeros_like(value)


def _first_change(change: Callable[[float], Array], step_size: float, smallest: float) -> Array:
    """The least by which a flat output can move, found by bisecting to the flat part's edge."""
    flat = 0.0
    while (t := round((flat + step_size) / 2 / smallest) * smallest) not in (flat, step_size):
        flat, step_size = (flat, t) if change(t).any() else (t, step_size)
    return np.asarray(np.abs(change(step_size)))


def _leaves_by_a_jump(
    departure: Callable[[float], float], step_size: float, smallest: float
) -> bool:
    """Bisects the departure from the line: a jump keeps its size, anything else shrinks."""
    near, far = (0.0, 0.0), (step_size, departure(step_size))
    whole = abs(far[1])
    for _ in range(limits.BISECTIONS):
        t = round((near[0] + far[0]) / 2 / smallest) * smallest
        if t in (near[0], far[0]) or abs(far[1] - near[1]) <= whole * limits.JUMP_SHARE:
            break
        middle = (t, departure(t))
        if abs(middle[1] - near[1]) >= abs(far[1] - middle[1]):
            far = middle
        else:
            near = middle
    return abs(far[1] - near[1]) > whole * limits.JUMP_SHARE


def slopes_add(
    change: Callable[[Array, list[float]], Array],
    tangent: Array,
    others: Iterable[Array],
    step_size: float,
    threshold: float,
) -> bool:
    """Whether the slope along `tangent` stays the same while the input moves along `others` too.

    At a tie it need not: the median of (1, 1, 1) has slope 0 in every entry, from both sides.
    """

    def excess(other: Array, step_sizes: list[float], alone: Array) -> Array:
        return np.asarray(change(other + tangent, step_sizes) - change(other, step_sizes) - alone)

    @functools.cache
    def alone_at(step_size: float) -> Array:
        return change(tangent, [step_size])

    def stays(other: Array, step_size: float, first: float) -> bool:
        """Curvature grows with the step and noise shrinks with it; a kink does neither.

        A jump shrinks too, but exactly in proportion.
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
