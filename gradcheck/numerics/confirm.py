"""The last word on one disagreement: nothing is called a fault until it survives this."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gradcheck.numerics.directions import Direction
from gradcheck.numerics.excuses import (
    autodiff_doubt,
    autodiff_scatter,
    cancelled,
    jitter_effect,
    slopes_add,
    too_rough,
)
from gradcheck.numerics.gauge import Gauge
from gradcheck.numerics.problem import Array, peak
from gradcheck.numerics.slopes import Ladder, Windows
from gradcheck.numerics.staircase import TINY_JUMP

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
    if finite and gap < _underflow(gauge, direction):
        ruling.tolerance += gap
        return ruling
    for other_value, other_bound in (
        _other_readings(gauge, ladder, grain, cotangent) if finite else ()
    ):
        margin = float(gauge.tolerance(other_value, other_bound)[0]) + slack
        if abs(analytic - other_value[0]) <= margin:
            return Ruling("agrees", analytic, float(other_value[0]), float(other_bound[0]), margin)
    if finite and (
        cancelled(gauge, ladder, direction.unit, analytic, numeric)
        or too_rough(gauge, windows, direction, analytic)
    ):
        ruling.tolerance += gap
        return ruling
    if not finite and abs(numeric) > float(np.finfo(gauge.x.dtype).max) / 16:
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
        steps = finest_steps(gap / 3)
        doubt = autodiff_doubt(gauge, cotangent, direction, analytic, steps, gap)
        near = jitter_effect(gauge, cotangent, direction, analytic, 4)
        # An effect that grows with the jitter is conditioning; noise or a jump stays the same.
        matters = gap <= allowed + 4 * near
        smooth = matters and jitter_effect(gauge, cotangent, direction, analytic, 1024) > 16 * near
        extra = 4 * near if smooth and near > min(abs(numeric), abs(analytic)) / 8 else 0.0
        # Many entries that move together cross kinks at every step.
        if doubt.narrow_feature or direction.entry is None or gap <= _MOST_AUTODIFF_NOISE * scale:
            extra = max(extra, 2 * doubt.size, 0.0 if smooth else 2 * near)
        if allowed + extra < gap <= _MOST_AUTODIFF_NOISE * scale:
            extra = max(extra, 2 * autodiff_scatter(gauge, cotangent, direction, float(steps[0])))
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


def _other_readings(
    gauge: Gauge, ladder: Ladder, grain: Array, cotangent: Array
) -> Iterator[tuple[Array, Array]]:
    """Slopes and bounds under other plausible ideas of what is rounding and what is real."""
    if grain[0]:  # the steps that passed for rounding are real
        value, bound = Windows(ladder, gauge.eps).best()
        coarse = 4 * grain[0] > TINY_JUMP * max(peak(ladder.up), peak(ladder.down))
        if gauge.problem.anatomy().rounds or (coarse and abs(value[0]) > 100 * bound[0]):
            yield value, bound
    # A small output is rounded at the scale of the largest one.
    shared = np.maximum(grain, gauge.eps * peak(gauge.level) * peak(cotangent))
    value, bound = Windows(ladder, gauge.eps, shared).best()
    if bound[0] < gauge.allowance * abs(value[0]):
        yield value, bound


def _underflow(gauge: Gauge, direction: Direction) -> float:
    """Slopes this small lose their digits in the backward pass, or are flushed to zero."""
    smallest = np.finfo(np.float32 if gauge.single else np.float64).tiny
    return float(smallest) / gauge.eps * peak(direction.vector)


def _override(gauge: Gauge, cotangent: Array, direction: Direction, numeric: float) -> float:
    entries = float(np.abs(cotangent).sum() * np.abs(direction.vector).sum()) if gauge.atol else 0
    return gauge.atol * entries + gauge.rtol * abs(numeric)
