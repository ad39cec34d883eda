"""Innocent explanations for autodiff and finite differences disagreeing on one slope."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from gradcheck.numerics.directions import Direction, signed_weights
from gradcheck.numerics.gauge import Gauge, projection
from gradcheck.numerics.problem import Array, norm, peak
from gradcheck.numerics.slopes import Ladder, Windows, extrapolation_weights

_LOST_BESIDE_ONE = 2.0**-48
_TOO_ROUGH = 2.0**-10  # more than this share of an output is structure, not rounding


def too_rough(gauge: Gauge, windows: Windows, direction: Direction, analytic: float) -> bool:
    """The function changes wildly between steps, and no step before that contradicts autodiff.

    Coarse steps then give a slope near zero whatever the true one is.
    """
    ladder, value, bound = windows.ladder, windows.value[:, 0], windows.bound[:, 0]
    swing = max(peak(ladder.up), peak(ladder.down))
    if swing <= 64 * gauge.eps * min(direction.unit, 1):  # a constant, up to rounding
        return False
    own = np.array(ladder.steps) <= max(direction.unit / 2, 16)  # far out it may grow at will
    scale = max(float(ladder.level[0]), peak(ladder.up[own]), peak(ladder.down[own]))
    smooth = bound * np.array(ladder.steps[2:]) <= _TOO_ROUGH * scale
    best, best_bound = (float(a[0]) for a in windows.best())
    if best_bound < abs(best) / 2 or (bound[smooth] <= best_bound).any():
        return False
    return not (np.abs(value - analytic) > 8 * bound)[smooth].any()


def cancelled(gauge: Gauge, ladder: Ladder, unit: float, analytic: float, numeric: float) -> bool:
    """Autodiff formed a tiny slope as the difference of two numbers near 1."""
    if analytic:
        numerator, denominator = abs(analytic).as_integer_ratio()
        lowest_bit = (numerator & -numerator) / denominator
        if abs(analytic - numeric) <= 2 * lowest_bit <= 8 * gauge.eps:
            return True
    # Deep in an exponential tail nothing is left of it. A complex output's size is its modulus.
    paired = any(block.width == 2 for block in gauge.problem.outputs.blocks)
    swing = max(peak(ladder.up), peak(ladder.down), peak(gauge.level) * paired)
    slope = max(abs(analytic), abs(numeric))
    if slope >= _LOST_BESIDE_ONE:
        return False
    # A first derivative that is differenced may be such a remnant itself.
    swing = max(swing, gauge.problem.anatomy().undifferentiated_level / unit)
    return slope * unit < _LOST_BESIDE_ONE * swing


def jitter_effect(
    gauge: Gauge, cotangent: Array, direction: Direction, analytic: float, places: int
) -> float:
    """How far autodiff's value moves when every input moves by some last places."""
    own = np.where(gauge.scales.movable, gauge.x, 0)
    points = (
        gauge.at(own * signed_weights(gauge.rng, own.size), places * gauge.problem.inputs.eps)
        for _ in range(3)
    )
    return peak(
        np.array([gauge.analytic(cotangent, direction.vector, x) - analytic for x in points])
    )


def slopes_add(
    gauge: Gauge,
    cotangent: Array,
    direction: Direction,
    slope: float,
    step: float,
    threshold: float,
    edges_count: bool,
) -> bool:
    """Whether the slope along `direction` stays the same while the other entries move too.

    At a tie it need not: the median of (1, 1, 1) has slope 0 in every entry, from both sides.
    """
    project, vector = projection(cotangent, gauge.y), direction.vector
    others = np.minimum(gauge.scales.even / direction.unit, 16 * peak(vector))
    others *= gauge.scales.movable
    if direction.entry is not None:
        others[direction.entry] = 0

    def deviation(aside: Array, t: float) -> float:
        ends = [project(gauge.problem.evaluate(gauge.at(aside + s * vector, t))) for s in (1, -1)]
        return (ends[0] - ends[1]) / (2 * t) - slope

    step = max(step, 256 * direction.quantum)
    threshold = max(threshold, 8 * abs(slope) * direction.quantum / step)
    patterns = [signed_weights(gauge.rng, vector.size) / 2 for _ in range(3)]
    if direction.entry is not None:
        tied = (gauge.x == gauge.x[direction.entry]) | (gauge.x == 0)
        # All one way; and apart by position, which is how sorting and selection break ties.
        later = np.where(np.arange(vector.size) < direction.entry, -2, 2).astype(vector.dtype)
        patterns += [np.abs(patterns[0]) * tied, later * tied] if tied.sum() > 1 else []
    # Steps from zero are so fine that an iterative kernel may take them for zero.
    from_zero = direction.entry is not None and gauge.x[direction.entry] == 0
    steps = sorted({step, max(step, direction.unit * 2.0**-16 * from_zero)})
    least_jump = _TOO_ROUGH * norm(cotangent * gauge.y)
    for pattern, size, sign in itertools.product(patterns, steps, (1, -1)):
        aside, t = others * pattern, sign * size
        first = deviation(aside, t)
        if math.isnan(first) and edges_count:
            return False
        if not abs(first) > threshold:
            continue
        # Curvature grows with the step and noise shrinks with it; a kink does neither.
        # A jump shrinks too, but exactly in proportion.
        at = functools.cache(functools.partial(deviation, aside))
        for power in (0, 1) if abs(first * t) > least_jump > 0 else (0,):
            if all(
                abs(at(factor * t) * factor**power - first) < abs(first) * leeway
                for factor, leeway in ((2, 0.25), (5, 0.25), (1 / 8, 0.5))
            ):
                return False
    return True


def autodiff_scatter(gauge: Gauge, cotangent: Array, direction: Direction, step: float) -> float:
    """How far autodiff's values within `step` of the point lie off a smooth curve.

    After a cancellation its rounding is a sawtooth, whose height a few samples can miss. It may
    depend on the last digits of the upstream gradient alone, so those vary too.
    """
    offsets, vector = gauge.rng.uniform(-1, 1, 12), direction.vector
    factors = 1 + gauge.rng.uniform(-1, 1, 12) * math.sqrt(gauge.eps)
    values = np.array(
        [
            gauge.analytic(cotangent * factor, vector, gauge.at(vector, t * step)) / factor
            for t, factor in zip(offsets.tolist(), factors.tolist(), strict=True)
        ]
    )
    if not np.isfinite(values).all():
        return 0.0
    curve = np.polynomial.Polynomial.fit(offsets, values, 4)
    return peak(values - curve(offsets))


@dataclass(frozen=True)
class Doubt:
    size: float
    narrow_feature: bool


def autodiff_doubt(
    gauge: Gauge, cotangent: Array, direction: Direction, analytic: float, steps: Array, gap: float
) -> Doubt:
    """How much autodiff's own value varies within the steps that contradict it.

    It varies if it is noisy, or if the function has a feature too narrow and low to measure.
    """

    def near(t: float) -> float:
        return gauge.analytic(cotangent, direction.vector, gauge.at(direction.vector, t))

    up, down = (np.array([near(sign * step) for step in steps]) for sign in (1, -1))
    mean, weights = (up + down) / 2, extrapolation_weights(steps)
    lower_order = np.concatenate([[0], extrapolation_weights(steps[1:])])
    size = max(
        abs(weights @ mean - analytic),
        2 * abs((weights - lower_order) @ mean),
        2 * abs((weights - lower_order) @ ((up - down) / steps)) * steps[2],
    )
    if not math.isfinite(size):
        return Doubt(0.0, False)
    closest = max(4 * direction.quantum, steps[2] * 2.0**-20)
    if direction.entry is not None and gauge.x[direction.entry] == 0:
        # Any closer to zero, and the function may not tell the point from the user's own.
        closest = max(closest, 4 * gauge.eps * direction.unit)
    narrow = (
        size > gap / 8
        and closest < steps[2] / 4
        and all(abs(near(t) - analytic) < gap / 8 for t in (closest, -closest))
    )
    return Doubt(float(size), bool(narrow))
