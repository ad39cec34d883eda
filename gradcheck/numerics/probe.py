"""One direction's measured slopes, compared with autodiff under a cotangent."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gradcheck.numerics.directions import Direction
from gradcheck.numerics.gauge import Effort, Gauge, sparse_dot, typical_bound
from gradcheck.numerics.outcome import WORST_RESOLUTION
from gradcheck.numerics.problem import Array, Block, norm, peak


@dataclass
class Comparison:
    cotangent: Array
    gradient: Array | None  # reverse mode only
    shares: list[float]  # each input's part of autodiff's slope
    gap: float
    tolerance: float
    override: float
    scale: float

    @property
    def agrees(self) -> bool:
        return self.gap <= self.tolerance + self.override

    @property
    def rough(self) -> bool:
        """Too imprecise for a pass, and with no clear disagreement either."""
        imprecise = self.tolerance > WORST_RESOLUTION / 2 * self.scale
        return imprecise and self.gap <= 4 * self.tolerance + self.override


class Probe:
    """One direction, measured, and compared under any number of cotangents."""

    def __init__(
        self, gauge: Gauge, direction: Direction, effort: Effort, excluded: Array | bool = False
    ) -> None:
        self.gauge, self.direction, self.effort = gauge, direction, effort
        self.slopes = slopes = gauge.slopes(direction, effort)
        usable = np.isfinite(slopes.bound) & ~(slopes.kink | excluded)
        self.live = slopes.value != 0  # one that wakes only at a long step has no noise either
        typical = typical_bound(slopes.bound, usable & self.live, 0.1)  # most may be on kinks
        if typical:
            usable &= slopes.bound <= np.maximum(1e-2 * np.abs(slopes.value), 1e3 * typical)
        self.usable = usable
        if not usable.all():
            slopes.value[~usable] = slopes.bound[~usable] = 0

    def cotangent(self) -> Array:
        return self.gauge.cotangent(self.slopes.bound, self.usable, self.live)

    def compare(
        self,
        cotangent: Array,
        blocks: list[Block],
        aligned: bool = False,
        gradient: Array | None = None,
    ) -> Comparison:
        """`aligned` says that the cotangent's signs are not independent of the direction's."""
        gauge, vector = self.gauge, self.direction.vector
        terms, errors = cotangent * self.slopes.value, cotangent * self.slopes.bound
        numeric, scale = float(terms.sum(dtype=np.float64)), norm(terms)
        if gradient is None and not gauge.problem.forward_mode:
            gradient = gauge.problem.pull(cotangent, gauge.x)
        shares = claimed_shares(gauge, cotangent, vector, blocks, gradient)
        scale = max(scale, abs(numeric))
        # Errors under independent random signs add in quadrature; under aligned ones they may not.
        tolerance = 2 * norm(errors) + 128 * gauge.eps * scale
        if aligned:
            tolerance += float(np.abs(errors).sum(dtype=np.float64))
        override = summed_override(gauge, cotangent, vector, scale)
        gap = abs(sum(shares) - numeric)
        gap = math.inf if math.isnan(gap) else gap
        return Comparison(cotangent, gradient, shares, gap, tolerance, override, scale)


def claimed_shares(
    gauge: Gauge, cotangent: Array, vector: Array, blocks: list[Block], gradient: Array | None
) -> list[float]:
    """Each input's part of autodiff's slope. Reverse mode reads it from `gradient`."""
    if gauge.problem.forward_mode or gradient is None:
        return [gauge.analytic(cotangent, _within(vector, block)) for block in blocks]
    return [sparse_dot(vector[block.span], gradient[block.span]) for block in blocks]


def summed_override(gauge: Gauge, cotangent: Array, vector: Array, scale: float) -> float:
    """What the user's `rtol` and `atol` allow in a sum of many slopes."""
    if not gauge.rtol and not gauge.atol:
        return 0.0
    return gauge.rtol * 3 * scale + gauge.atol * 3 * norm(cotangent) * peak(vector)


def _within(vector: Array, block: Block) -> Array:
    out = np.zeros_like(vector)
    out[block.span] = vector[block.span]
    return out
