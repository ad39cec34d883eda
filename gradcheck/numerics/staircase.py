"""Tells rounding from real structure where fine and coarse steps disagree.

Below the last place of some intermediate value a function looks flat, with no noise at all.
So does a ReLU beside its kink, and so does `floor`. Rounding leaves the flat part by a jump,
which a kink does not, and that jump is tiny or comes from a function with no stepping op.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradcheck.numerics.problem import Anatomy, Array
from gradcheck.numerics.slopes import Ladder, Windows

TINY_JUMP = 2.0**-11  # of the output's whole swing
_ABRUPT = 2.0**16  # hardly a smooth function grows this much from one step to the next
_MOST_OUTPUTS = 1 << 15


def rounding_grain(
    ladder: Ladder,
    eps: float,
    quantum: float,
    change: Callable[[float], Array],
    anatomy: Callable[[], Anatomy],
) -> Array:
    """The noise that the finest steps hide, for each output. `change(t)` evaluates a step."""
    grain = np.zeros_like(ladder.level)
    verdict: bool | None = None
    for start in range(0, grain.size, _MOST_OUTPUTS):
        part = ladder.columns(slice(start, start + _MOST_OUTPUTS))
        windows = Windows(part, eps)
        value, bound = windows.best()
        apart = np.abs(windows.value - value)
        conflict = np.where(apart > 4 * (windows.bound + bound), apart, 0).max(axis=0)
        steps = np.array([*part.steps, *(-step for step in part.steps)])[:, None]
        changes = np.concatenate([part.up, part.down])
        departure = np.nan_to_num(np.abs(changes - steps * value), nan=0.0, posinf=0.0)
        left_line = departure > np.abs(steps) * (conflict / 8 + 2 * bound) + 8 * eps * part.level
        flat = (part.up[-1] == 0) & (part.down[-1] == 0) & (np.abs(value) <= bound)
        left_line |= flat & (departure > 0) & (changes != 0)
        onset = np.where(left_line, np.abs(steps), np.inf).argmin(axis=0)
        size = departure[onset, np.arange(len(onset))]
        swing = np.fmax.reduce(np.abs(changes), axis=0)
        both_ways = part.up.any(axis=0) & part.down.any(axis=0)
        # One output alone is worth a closer look even if it moves only one way.
        doubtful = left_line.any(axis=0) & ((conflict > 0) | flat & (both_ways | (grain.size == 1)))
        doubtful &= size > 2 * eps * part.level  # less is allowed for already
        if not doubtful.any():
            continue
        if verdict is None:
            j = int(np.flatnonzero(doubtful)[0])
            verdict = _leaves_by_a_jump(
                change, start + j, float(value[j]), float(steps[onset[j], 0]), quantum
            )
        if verdict:
            doubtful &= size < _largest_rounding(anatomy(), eps) * swing
            grain[start : start + len(size)] = np.where(doubtful, size / 4, 0)
    return grain


def distant_grain(
    ladder: Ladder, eps: float, change: Callable[[float], Array], anatomy: Callable[[], Anatomy]
) -> float:
    """The same for one output that is nearly flat, and in which a jump dwarfs all before it."""
    sizes = np.nan_to_num(np.maximum(np.abs(ladder.up), np.abs(ladder.down))[:, 0], posinf=0.0)
    finer = np.maximum(np.maximum.accumulate(sizes[::-1])[::-1], 8 * eps * ladder.level[0])
    abrupt = np.flatnonzero((sizes[:-1] > _ABRUPT * finer[1:]) & (finer[1:] > 0))
    for k in abrupt.tolist():  # coarsest first: each rounding on the way has its own staircase
        step = ladder.steps[k] * (1 if abs(ladder.up[k, 0]) == sizes[k] else -1)
        small = sizes[k] < _largest_rounding(anatomy(), eps) * sizes.max()
        # An exponential on its way to overflow looks like a jump for a dozen halvings.
        if small and _leaves_by_a_jump(change, 0, 0.0, step, ladder.quantum, halvings=24):
            return float(sizes[k]) / 4
    return 0.0


def _largest_rounding(anatomy: Anatomy, eps: float) -> float:
    """The share of an output's swing up to which a jump is taken for rounding."""
    if anatomy.rounds:
        return 8 * max(eps, anatomy.eps)
    return TINY_JUMP if anatomy.has_steps else np.inf


def _leaves_by_a_jump(
    change: Callable[[float], Array],
    output: int,
    slope: float,
    step: float,
    quantum: float,
    halvings: int = 9,
) -> bool:
    """Bisects the departure from the line: a jump keeps its size, anything else shrinks."""

    def departure(t: float) -> float:
        return float(change(t)[output]) - slope * t

    near, far = (0.0, 0.0), (step, departure(step))
    whole = abs(far[1])
    for _ in range(halvings):
        t = round((near[0] + far[0]) / 2 / quantum) * quantum
        if t in (near[0], far[0]):
            break
        middle = (t, departure(t))
        if abs(middle[1] - near[1]) >= abs(far[1] - middle[1]):
            far = middle
        else:
            near = middle
    return abs(far[1] - near[1]) > whole / 24
