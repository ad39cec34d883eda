"""One direction's measured slopes, compared with autodiff under an upstream gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, compare, local_scale
from gradcheck.numerics.directions import (
    Direction,
    Effort,
    equal_weights,
    power_of_two,
    signed_weights,
)
from gradcheck.numerics.layout import EPS32, Array, Block, norm, peak, sparse_dot, thinned


@dataclass
class Trial:
    """A probe under one upstream gradient."""

    probe: Probe
    cotangent: Array
    claim: float
    measured: float
    bound: float
    rounding: float  # the part of it that was measured, and is no allowance
    slack: float
    scale: float  # of a sum of these slopes under random signs, or of the sum itself if larger
    shares: dict[Block, float]  # each tensor's part of autodiff's slope

    def comparison(self, signal: float | None = None) -> Comparison:
        signal = self.scale if signal is None else signal
        return compare(self.claim, self.measured, self.bound, self.slack, signal)

    @property
    def gap(self) -> float:
        return abs(self.claim - self.measured)

    @property
    def disagrees(self) -> bool:
        """Under an upstream gradient of zero, as where no output is usable, nothing is known."""
        return self.comparison().disagrees and bool(self.cotangent.any())

    @property
    def is_sharp(self) -> bool:
        return self.bound < limits.WORST_RESOLUTION * self.scale

    @property
    def leaves_no_doubt(self) -> bool:
        """It resolves each tensor as finely as the direction along the gradient would."""
        least = min(map(abs, self.shares.values())) * self.probe.comparator.allowance
        return max(self.gap, self.rounding) <= limits.SUSPICION * least / 2


class Probe:
    def __init__(
        self, comparator: Comparator, blocks: list[Block], direction: Direction, effort: Effort
    ) -> None:
        self.comparator, self.blocks, self.direction, self.effort = (
            comparator,
            blocks,
            direction,
            effort,
        )
        self.slope = slope = comparator.oracle.slopes(direction, effort)
        self.usable = slope.smooth.copy()
        self.noisiest = peak(slope.bound)
        self.unseen = 0.0  # how large the slopes of the excluded outputs may be
        for output in comparator.problem.outputs.blocks:
            value, bound, usable = (a[output.span] for a in (slope.value, slope.bound, self.usable))
            # Most outputs may be on kinks, so a low quantile stands for the sound ones.
            if typical := _quantile(bound, usable & (value != 0), 0.1):
                noisy = bound > limits.NOISY_OUTPUT * typical
                if noisy.any():  # a saturated softmax's 1 is noisy only beside its zeros
                    noisy &= bound > EPS32 * local_scale(value * usable)
                usable &= ~noisy | (bound <= limits.WORST_RESOLUTION * np.abs(value))
        self.exclude(~self.usable)

    def exclude(self, outputs: Array) -> None:
        if outputs.any():
            most = np.where(self.slope.smooth, np.abs(self.slope.value) + self.slope.bound, np.inf)
            self.unseen += norm(most[outputs])
            self.usable &= ~outputs
            self.slope.value[outputs] = self.slope.bound[outputs] = 0

    @property
    def bends(self) -> bool:
        """Whether the two sides differ by more than curvature and rounding make them."""
        slope, function = self.slope, self.comparator.oracle.function
        if not slope.smooth.all():
            return True
        step_size = min(self.direction.step_sizes(self.effort, function.eps)[:3])
        rounding = limits.JUMP_ULPS * function.eps * peak(function.magnitudes) / step_size
        blunt = norm(slope.bound) > limits.SHARP * norm(slope.value)
        return self.noisiest > rounding and (blunt or not self.usable.all())

    def weights(self) -> Array:
        """Each output tensor weighs the same, and within it a noisy output weighs less.

        None weighs more than the typical live one: a dead output has no noise, a lucky one seems
        to have none, and either would otherwise take all the weight.
        """
        slope, problem = self.slope, self.comparator.problem
        sizes = np.abs(slope.value) + slope.bound / self.comparator.allowance
        for output in problem.outputs.blocks:
            part, value = sizes[output.span], slope.value[output.span]
            np.maximum(part, _quantile(part, value != 0, 0.5) or peak(sizes) or 1.0, out=part)
        weights = equal_weights(sizes, problem.precision.eps)
        return np.asarray(weights * self.usable, problem.outputs.dtype)

    def trial(self, cotangent: Array, claims: AnalyticDerivative | None = None) -> Trial:
        comparator, tangent = self.comparator, self.direction.tangent
        claims, precision = claims or comparator.claims, comparator.problem.precision
        terms = cotangent * self.slope.value
        measured, gradient = float(terms.sum(dtype=np.float64)), claims.gradient(cotangent)
        shares = {b: sparse_dot(tangent[b.span], gradient[b.span]) for b in self.blocks}
        claim = claims.slope(cotangent, tangent) if claims.forward_mode else sum(shares.values())
        if len(shares) == 1:
            shares = dict.fromkeys(shares, claim)
        scale = max(norm(terms), abs(measured))
        products = np.nan_to_num(thinned(tangent) * thinned(gradient), posinf=0, neginf=0)
        scattered = norm(products) * math.sqrt(tangent.size / max(products.size, 1))
        # Errors under independent random signs add in quadrature.
        rounding = 2 * norm(cotangent * self.slope.bound)
        rounding += limits.rounding_of_a_sum(precision.eps) * max(scattered, scale)
        # What a constant may be off by is allowed to each entry, and never to their sum.
        floor = limits.SUSPICION * limits.allowance(precision.eps) + min(precision.constants, EPS32)
        bound = rounding + floor * scale / math.sqrt(len(shares))
        sums = (
            limits.NOISE_MARGIN * norm(cotangent) * peak(tangent) if comparator.slack.atol else 0.0
        )
        slack = float(comparator.slack.of(limits.NOISE_MARGIN * scale, sums))
        return Trial(self, cotangent, claim, measured, bound, rounding, slack, scale, shares)


def _quantile(values: Array, among: Array, share: float) -> float:
    sample = thinned(values)[thinned(among)]
    sample = sample if sample.size > limits.SAMPLE**2 else thinned(values[among])
    return float(np.sort(sample)[int(share * sample.size)]) if sample.size else 0.0


def at_random(comparator: Comparator, blocks: list[Block], free: Array) -> Direction:
    """A direction in which each tensor has a like share of the slope."""
    claims, scales = comparator.claims, comparator.problem.scales
    shares = [1.0 if block in claims.silent else claims.strengths[block] for block in blocks]
    parts = (scales.random(comparator.rng, block, free[block.span]) for block in blocks)
    return scales.along(zip(blocks, parts, _equalisers(comparator, shares), strict=True))


def along_gradient(agreed: Trial, free: Array) -> Direction:
    """Along the gradient's signs all shares add up, which resolves a common factor."""
    comparator, blocks = agreed.probe.comparator, agreed.probe.blocks
    scales, guide = comparator.problem.scales, comparator.claims.gradient(agreed.cotangent)
    tangent, shares = np.zeros_like(agreed.probe.direction.tangent), []
    for block in blocks:
        values = scales.of[block].units(relative=True)  # such steps stay inside the domain
        values *= signed_weights(comparator.rng, block.size)
        gradient = guide[block.span]
        np.copysign(values, gradient, out=values, where=gradient != 0, casting="same_kind")
        shares.append(
            abs(
                sparse_dot(np.multiply(values, free[block.span], out=tangent[block.span]), gradient)
            )
        )
    # With unequal shares of both signs, two faults are unlikely to cancel.
    factors = (
        comparator.rng.choice([-1, 1], len(shares)) * _equalisers(comparator, shares)
    ).tolist()
    return scales.along(
        zip(blocks, (tangent[b.span] for b in blocks), factors, strict=True), tangent
    )


def _equalisers(comparator: Comparator, shares: list[float]) -> list[float]:
    """Factors that bring each share down to the faintest. Many of them add up, so less."""
    least = min((share for share in shares if share > 0), default=1.0)
    crowd = math.sqrt(len(shares)) if comparator.oracle.function.eps >= EPS32 else 1.0
    return [power_of_two((least / share if share > 0 else 1.0) / crowd) for share in shares]
