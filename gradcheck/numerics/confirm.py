"""The last word on one disagreement: nothing is called a fault until it survives this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gradcheck.numerics.directions import Direction, signed_weights
from gradcheck.numerics.gauge import Gauge, projection
from gradcheck.numerics.problem import Array, peak
from gradcheck.numerics.slopes import Ladder, Windows, extrapolation_weights
from gradcheck.numerics.staircase import TINY_JUMP

_LOST_BESIDE_ONE = 2.0**-48
_MOST_AUTODIFF_NOISE = 1e-3  # of the gradient's scale; more than this is a fault in itself


@dataclass
class Ruling:
    kind: Literal["fault", "agrees", "kink", "overflow"]
    analytic: float
    numeric: float
    bound: float  # of the numerical value
    tolerance: float  # everything that was allowed, except the user's overrides
    curve: list[tuple[float, float]] = field(default_factory=list)  # (step, discrepancy)


def confirm(
    gauge: Gauge, cotangent: Array, direction: Direction, slack: float = 0.0, scale: float = 0.0
) -> Ruling:
    """Measures one slope afresh at every step size, and looks for an innocent explanation.

    `slack` is rounding known to be in autodiff's value, and `scale` that of its neighbours.
    """
    gauge.look_inside()
    ladder, grain = gauge.series(cotangent, direction)
    windows = Windows(ladder, gauge.eps, grain)
    value, bound = windows.best()
    analytic, numeric = gauge.analytic(cotangent, direction.vector), float(value[0])
    tolerance = float(gauge.tolerance(value, bound)[0]) + slack
    ruling = Ruling("agrees", analytic, numeric, float(bound[0]), tolerance)
    if windows.kinks(value, bound)[0]:
        ruling.kind = "kink"
        return ruling
    scale = max(scale, abs(numeric), float(ladder.level[0]) / direction.unit)
    finite = math.isfinite(analytic)
    gap = abs(analytic - numeric) if finite else max(abs(numeric), scale, 1e-30)
    allowed = tolerance + _override(gauge, cotangent, direction, numeric)
    if finite and gap <= allowed:
        return ruling
    if finite and grain[0] and (plain := _without_grain(gauge, ladder, grain, analytic, slack)):
        return plain
    if finite and _saturated(ladder, direction, max(abs(analytic), abs(numeric))):
        ruling.tolerance += gap
        return ruling
    if not finite and abs(numeric) > float(np.finfo(gauge.problem.inputs.dtype).max) / 16:
        ruling.kind = "overflow"
        return ruling

    def finest_steps(precision: float) -> Array:
        sharp = windows.bound[:, 0] <= max(precision, ruling.bound)
        window = np.flatnonzero(sharp & (np.abs(windows.value[:, 0] - numeric) <= gap / 2))[-1]
        return np.array(ladder.steps[window : window + 3])

    step = float(finest_steps(gap / 1024)[2])
    threshold = max(gap / 64, 3 * ruling.bound)
    if not slopes_add(gauge, cotangent, direction, numeric, step, threshold, not finite):
        ruling.kind = "kink"
        return ruling
    if finite:
        doubt = _autodiff_doubt(gauge, cotangent, direction, analytic, finest_steps(gap / 3), gap)
        near, far = (_jitter_effect(gauge, cotangent, direction, analytic, k) for k in (4, 1024))
        # An effect that grows with the jitter is conditioning; noise or a jump stays the same.
        smooth = far > 16 * near
        extra = 4 * near if smooth and near > min(abs(numeric), abs(analytic)) / 8 else 0.0
        if doubt.narrow_feature or gap <= _MOST_AUTODIFF_NOISE * scale:
            extra = max(extra, 2 * doubt.size, 0.0 if smooth else 2 * near)
        if gap <= allowed + extra:
            ruling.tolerance += extra
            return ruling
    ruling.kind = "fault"
    central = (ladder.up - ladder.down)[:, 0] / (2 * np.array(ladder.steps))
    ruling.curve = [
        (step, float(error))
        for step, error in zip(ladder.steps, np.abs(central - analytic), strict=True)
        if np.isfinite(error)
    ]
    return ruling


def _without_grain(
    gauge: Gauge, ladder: Ladder, grain: Array, analytic: float, slack: float
) -> Ruling | None:
    """Agreement with the fine steps alone, where what passed for rounding may be real."""
    value, bound = Windows(ladder, gauge.eps).best()
    tolerance = float(gauge.tolerance(value, bound)[0]) + slack
    coarse = 4 * grain[0] > TINY_JUMP * max(peak(ladder.up), peak(ladder.down))
    real = gauge.problem.anatomy().rounds or (coarse and abs(value[0]) > 100 * bound[0])
    if real and abs(analytic - value[0]) <= tolerance:
        return Ruling("agrees", analytic, float(value[0]), float(bound[0]), tolerance)
    return None


def _saturated(ladder: Ladder, direction: Direction, slope: float) -> bool:
    """Deep in an exponential tail, autodiff forms the slope as a difference of numbers near 1."""
    swing = max(peak(ladder.up), peak(ladder.down))
    return slope < _LOST_BESIDE_ONE and slope * direction.unit < _LOST_BESIDE_ONE * swing


def _jitter_effect(
    gauge: Gauge, cotangent: Array, direction: Direction, analytic: float, places: int
) -> float:
    """How far autodiff's value moves when every input moves by some last places."""
    own = np.where(gauge.scales.movable, gauge.x, 0)
    points = (gauge.at(own * signed_weights(gauge.rng, own.size), places * gauge.problem.inputs.eps) for _ in range(3))
    return peak(np.array([gauge.analytic(cotangent, direction.vector, x) - analytic for x in points]))


def _override(gauge: Gauge, cotangent: Array, direction: Direction, numeric: float) -> float:
    entries = float(np.abs(cotangent).sum() * np.abs(direction.vector).sum()) if gauge.atol else 0
    return gauge.atol * entries + gauge.rtol * abs(numeric)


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
        ends = [
            project(gauge.problem.evaluate(gauge.at(aside + s * vector, t))) for s in (1, -1)
        ]
        return (ends[0] - ends[1]) / (2 * t) - slope

    step = max(step, 256 * direction.quantum)
    threshold = max(threshold, 8 * abs(slope) * direction.quantum / step)
    patterns = [signed_weights(gauge.rng, vector.size) / 2 for _ in range(3)]
    patterns[0] = np.abs(patterns[0])
    if direction.entry is not None:  # breaks ties by position, as sorting and selection ops do
        patterns.append(np.where(np.arange(vector.size) < direction.entry, -2, 2).astype(vector.dtype))
    for aside in (others * pattern for pattern in patterns):
        for t in (step, -step):
            first = deviation(aside, t)
            if math.isnan(first) and edges_count:
                return False
            # Curvature grows with the step and noise shrinks with it; a kink does neither.
            if abs(first) > threshold and all(
                abs(deviation(aside, factor * t) - first) < 0.25 * abs(first) for factor in (2, 5)
            ):
                return False
    return True


@dataclass(frozen=True)
class _Doubt:
    size: float
    narrow_feature: bool


def _autodiff_doubt(
    gauge: Gauge, cotangent: Array, direction: Direction, analytic: float, steps: Array, gap: float
) -> _Doubt:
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
        return _Doubt(0.0, False)
    closest = max(4 * direction.quantum, steps[2] * 2.0**-20)
    if direction.entry is not None and gauge.x[direction.entry] == 0:
        # Any closer to zero, and the function may not tell the point from the user's own.
        closest = max(closest, 4 * gauge.eps * direction.unit)
    narrow = (
        size > gap / 8
        and closest < steps[2] / 4
        and all(abs(near(t) - analytic) < gap / 8 for t in (closest, -closest))
    )
    return _Doubt(float(size), bool(narrow))
