"""Finds the rounding that a sweep's finest step sizes hide.

If a value inside a function is rounded coarsely, the function is a staircase. On one stair it looks
flat or straight, with no noise at all, so a fine step size gives a wrong slope with a tiny bound.

A ReLU beside its kink looks the same, and so does `floor`. What tells them apart is how the
function leaves its line: rounding leaves it by a tiny jump, `floor` by a large one, and a kink by
none.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.differences import Windows, with_finer
from gradcheck.numerics.layout import Array


def hidden_noise(
    windows: Windows, change: Callable[[float], Array], largest_rounding: float
) -> Array:
    """The hidden rounding of each output. `change(h)` gives their changes at one step size.

    A jump counts as rounding up to the share `largest_rounding` of an output's swing.
    """
    sweep, (value, bound) = windows.sweep, windows.best()
    # These have a row for each positive step size, and then for each negative one.
    step_sizes = np.array([*sweep.step_sizes, *(-size for size in sweep.step_sizes)])[:, None]
    changes = np.concatenate([sweep.up, sweep.down])
    departure = np.nan_to_num(np.abs(changes - step_sizes * value), nan=0.0, posinf=0.0)
    most = largest_rounding * np.fmax.reduce(np.abs(changes), axis=0)
    # A smaller departure from the best line is within the bound already, and a larger one is real.
    plausible = (departure > limits.SLOW_CONVERGENCE * windows.floor[-1]) & (departure < most)
    flat = (sweep.up[-1] == 0) & (sweep.down[-1] == 0) & (np.abs(value) <= bound)
    # One output alone is worth a closer look even if it moves only one way.
    both_ways = sweep.up.any(axis=0) & sweep.down.any(axis=0) | (value.size == 1)
    conflicts, beyond = _conflicts(windows, value, bound, step_sizes, departure)
    suspects = [each | flat & both_ways & (changes != 0) for each in conflicts]
    off_the_line = suspects[0] | suspects[1]
    # For each way of suspecting a stair, the row of the finest step size at which it shows.
    shown = [each & plausible for each in (*suspects, *beyond)]
    finest = [np.where(s, np.abs(step_sizes), np.inf).argmin(axis=0) for s in shown if s.any()]
    onsets = list({rows.tobytes(): rows for rows in finest}.values())
    if value.size == 1:  # even if no coarse window is sharp, a stair dwarfs all finer departures
        finer = with_finer(np.maximum, np.maximum(*np.split(departure, 2)))
        abrupt = departure * limits.NEGLIGIBLE > np.tile(np.vstack([finer[1:], finer[-1:]]), (2, 1))
        off_the_line |= abrupt
        onsets[:0] = sorted(
            np.argwhere((abrupt & plausible)[:, 0]), key=lambda k: -departure[k[0], 0]
        )
    for onset in onsets:
        at = onset, np.arange(len(onset))
        if not (doubtful := (off_the_line & plausible)[at]).any():
            continue
        first = int(doubtful.argmax())  # bisecting one output decides for all of them

        def off_line(h: float, j: int = first) -> float:
            return float(change(h)[j]) - float(value[j]) * h

        if _leaves_by_a_jump(
            off_line, float(step_sizes[onset[first], 0]), sweep.smallest_step_size
        ):
            return np.where(doubtful, departure[at] / 4, 0).astype(value.dtype)
    if value.size == 1 and flat[0] and changes.any():
        # A saturated loss grows so fast that its first stair is lost in the rest.
        onset = np.where(changes != 0, np.abs(step_sizes), np.inf).argmin()
        stair = _first_change(change, float(step_sizes[onset, 0]), sweep.smallest_step_size)
        return np.where(stair < most, stair / 4, 0).astype(value.dtype)
    return np.zeros_like(value)


def _conflicts(
    windows: Windows, value: Array, bound: Array, step_sizes: Array, departure: Array
) -> tuple[list[Array], list[Array]]:
    """Flags the step sizes at which the function follows a window that the best one overruled.

    The best window may lie on one stair, and the overruled one have the true slope. Two are tried:
    the farthest, and the sharpest, as the farthest may lie beyond a real kink. The second list has
    the same flags without the step sizes below the best window, where finer rounding may show.
    """
    apart = np.abs(windows.value - value)
    overruled = np.where(apart > windows.bound + limits.VETO * bound, apart, 0)
    sharpest = np.where(overruled > 0, windows.bound, np.inf).argmin(axis=0), np.arange(value.size)
    sizes, flags = np.abs(step_sizes), []
    for gap in (overruled.max(axis=0), overruled[sharpest]):
        least = np.maximum(gap / limits.SLOW_CONVERGENCE, limits.VETO * bound)
        flags.append((departure > sizes * least) & (gap > 0))
    return flags, [each & (sizes >= step_sizes[apart.argmin(axis=0), 0]) for each in flags]


def _first_change(change: Callable[[float], Array], step_size: float, smallest: float) -> Array:
    """The least by which a flat output can move, found by bisecting to the flat part's edge."""
    flat = 0.0
    while (t := round((flat + step_size) / 2 / smallest) * smallest) not in (flat, step_size):
        flat, step_size = (flat, t) if change(t).any() else (t, step_size)
    return np.asarray(np.abs(change(step_size)))


def _leaves_by_a_jump(
    departure: Callable[[float], float], step_size: float, smallest: float
) -> bool:
    """Bisects towards where the function leaves its line. Only a jump keeps its size on the way."""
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
