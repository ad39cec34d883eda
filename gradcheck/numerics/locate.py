"""Narrows a failed probe to one output and one input entry, by bisection."""

from __future__ import annotations

import math

import numpy as np

from gradcheck.numerics.confirm import Ruling
from gradcheck.numerics.directions import Direction
from gradcheck.numerics.gauge import Effort, Gauge, projection, sparse_dot
from gradcheck.numerics.outcome import Fault
from gradcheck.numerics.problem import Array, dot, norm
from gradcheck.numerics.slopes import Ladder, Slopes, Windows, extrapolation_weights

_BISECTED = 64  # among more outputs than this, guessing the place saves backward passes


def fault_at(ruling: Ruling, cotangent: Array, entry: int, output: int) -> Fault:
    """A confirmed ruling as a Jacobian entry: per unit of that output's upstream gradient."""
    weight = float(cotangent[output]) or 1.0
    fault = Fault(
        entry,
        output,
        ruling.analytic / weight,
        ruling.numeric / weight,
        ruling.bound / abs(weight),
        cotangent,
        [(step, error / abs(weight)) for step, error in ruling.curve],
    )
    if np.count_nonzero(cotangent) > 1:
        fault.remark = "it shows only with an upstream gradient on several outputs at once"
    return fault


def _only(vector: Array, kept: Array) -> Array:
    out = np.zeros_like(vector)
    if kept[-1] - kept[0] == len(kept) - 1:
        out[kept[0] : kept[-1] + 1] = vector[kept[0] : kept[-1] + 1]
    else:
        out[kept] = vector[kept]
    return out


def _excess(gap: float, bound: float) -> float:
    return math.inf if math.isnan(gap) else abs(gap) / (bound + 1e-300)


def narrow_cotangent(gauge: Gauge, cotangent: Array, direction: Direction, slopes: Slopes) -> Array:
    """The single output of `cotangent` that disagrees most. Costs no finite differences."""
    numeric = np.where(cotangent != 0, cotangent * slopes.value, 0)
    spread = np.where(cotangent != 0, cotangent * slopes.bound, 0)
    support = np.flatnonzero(cotangent)

    def gap(kept: Array) -> float:
        analytic = gauge.analytic(_only(cotangent, kept), direction.vector)
        return analytic - float(numeric[kept].sum(dtype=np.float64))

    def around_centre() -> Array:
        """A lone wrong output gives its place away when a ramp weighs the outputs."""
        ramp = np.zeros_like(cotangent)
        ramp[support] = np.linspace(-1, 1, len(support), dtype=ramp.dtype)
        tilted = gauge.analytic(cotangent * ramp, direction.vector) - dot(numeric, ramp)
        place = float(np.clip(np.nan_to_num(np.divide(tilted, whole)), -1, 1))
        centre, reach = round((place + 1) / 2 * (len(support) - 1)), len(support) // 128
        return support[max(centre - reach, 0) : centre + reach + 1]

    whole, linear = gap(support), None
    while len(support) > _BISECTED:
        near = around_centre()
        if not abs((near_gap := gap(near)) - whole) < abs(whole) / 4:
            break
        support, whole = near, near_gap
    while len(support) > 1:
        left, right = np.array_split(support, 2)
        left_gap = gap(left)
        # A linear backward pass gives the other half for free.
        right_gap = whole - left_gap if linear else gap(right)
        if linear is None:
            linear = abs(left_gap + right_gap - whole) < 1e-2 * abs(whole)
        if _excess(left_gap, norm(spread[left])) >= _excess(right_gap, norm(spread[right])):
            support, whole = left, left_gap
        else:
            support, whole = right, right_gap
    return _only(cotangent, support)


def narrow_direction(gauge: Gauge, cotangent: Array, direction: Direction, effort: Effort) -> int:
    """The input entry of `direction` whose slope disagrees most, for one weighted sum."""
    support = np.flatnonzero(direction.vector)
    if len(support) == 1:
        return int(support[0])
    problem, project = gauge.problem, projection(cotangent, gauge.y)
    gradient = None if problem.forward_mode else problem.pull(cotangent, gauge.x)

    def changes(vector: Array, steps: tuple[float, ...], sign: int) -> Array:
        return np.array([project(problem.evaluate(gauge.at(vector, sign * t))) for t in steps])

    quick = effort == Effort.QUICK
    steps = direction.quick_steps(gauge.eps) if quick else direction.full_steps()
    up, down = (changes(direction.vector, steps, sign)[:, None] for sign in (1, -1))
    level = np.array([norm(cotangent * gauge.y)])
    windows = Windows(Ladder(steps, up, down, level, direction.quantum), gauge.eps)
    value, bound = windows.best()
    window = int(np.abs(windows.bound[:, 0] - bound[0]).argmin()) if np.isfinite(bound[0]) else 0

    def analytic(vector: Array) -> float:
        if gradient is None:
            return gauge.analytic(cotangent, vector)
        return sparse_dot(vector, gradient)

    # The cheapest stencil that is accurate enough: usually one central difference.
    claimed = analytic(direction.vector)
    for first in (2, 1, 0):
        used = slice(window + first, window + 3)
        h = np.array(steps[used])
        weights = extrapolation_weights(h) / (2 * h)
        estimate = dot(weights, (up - down)[used, 0])
        if abs(estimate - value[0]) + bound[0] < abs(claimed - value[0]) / 64:
            break
    whole = claimed - estimate
    while len(support) > 1:
        left, right = np.array_split(support, 2)
        vector = _only(direction.vector, left)
        odd = changes(vector, steps[used], 1) - changes(vector, steps[used], -1)
        left_gap = analytic(vector) - dot(weights, odd)
        if _excess(left_gap, 1.0) >= _excess(whole - left_gap, 1.0):
            support, whole = left, left_gap
        else:
            support, whole = right, whole - left_gap
    return int(support[0])
