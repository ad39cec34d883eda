"""One direction's measured slopes, compared with autodiff under an upstream gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.claims import Claims
from gradcheck.numerics.compare import Comparison, compare, local_scale
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.directions import Direction, Effort, equal_weights
from gradcheck.numerics.layout import EPS32, Array, Block, norm, peak, sparse_dot, thinned


@dataclass
class Trial:
    """A probe under one upstream gradient."""

    probe: Probe
    upstream: Array
    claim: float
    measured: float
    bound: float
    rounding: float  # the part of it that was measured, and is no allowance
    slack: float
    scale: float  # of a sum of these slopes under random signs, or of the sum itself if larger
    shares: dict[Block, float]  # each tensor's part of autodiff's slope
    mostly_rounding: bool  # of autodiff, so that more steps would not help

    def comparison(self, signal: float | None = None) -> Comparison:
        signal = self.scale if signal is None else signal
        return compare(self.claim, self.measured, self.bound, self.slack, signal)

    @property
    def is_sharp(self) -> bool:
        return self.bound < self.probe.inquiry.limit * self.scale

    @property
    def agrees_closely(self) -> bool:
        return abs(self.claim - self.measured) <= self.rounding

    @property
    def leaves_no_doubt(self) -> bool:
        """It resolves each tensor as finely as the direction along the gradient would."""
        least = min(map(abs, self.shares.values())) * self.probe.inquiry.allowance
        return self.agrees_closely and self.rounding <= limits.SUSPICION * least / 2


class Probe:
    def __init__(
        self, inquiry: Inquiry, blocks: list[Block], direction: Direction, effort: Effort
    ) -> None:
        self.inquiry, self.blocks, self.direction, self.effort = inquiry, blocks, direction, effort
        self.slope = slope = inquiry.oracle.slopes(direction, effort)
        self.usable = slope.smooth.copy()
        self.unseen = 0.0  # how large the slopes of the excluded outputs may be
        for output in inquiry.claims.problem.outputs.blocks:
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

    def weights(self, damped: bool = False) -> Array:
        """Each output tensor weighs the same, and within it a noisy output weighs less.

        None weighs more than the typical live one: a dead output has no noise, a lucky one seems
        to have none, and either would otherwise take all the weight. If `damped`, a saturated one
        weighs little, as autodiff may round it at its own size and not at that of its slope.
        """
        slope, problem = self.slope, self.inquiry.claims.problem
        allowance, levels = self.inquiry.allowance, self.inquiry.oracle.level
        sizes = np.abs(slope.value) + slope.bound / allowance
        rounding = min(limits.places_of_a_run(problem.eps) / allowance, 1.0)
        for output in problem.outputs.blocks:
            part, value, level = (a[output.span] for a in (sizes, slope.value, levels))
            typical = _quantile(part, value != 0, 0.5) or peak(sizes) or 1.0
            np.maximum(part, typical, out=part)
            if damped:
                least = level * (rounding * local_scale(value) / (peak(level) or 1.0))
                np.maximum(part, least, out=part, casting="same_kind")
        return np.asarray(equal_weights(sizes, problem.eps) * self.usable, problem.outputs.dtype)

    def trial(self, upstream: Array, claims: Claims | None = None) -> Trial:
        inquiry, vector = self.inquiry, self.direction.vector
        claims = claims or inquiry.claims
        terms = upstream * self.slope.value
        measured = float(terms.sum(dtype=np.float64))
        gradient, shares, rounding = claims.gradient(upstream), {}, []
        for block in self.blocks:
            shares[block] = sparse_dot(vector[block.span], gradient[block.span])
            scattered = norm(
                np.nan_to_num(thinned(vector[block.span]) * thinned(gradient[block.span]))
            )
            scattered *= math.sqrt(block.size / thinned(vector[block.span]).size)
            rounding += [limits.NOISE_MARGIN * claims.noise(block) * scattered]
            rounding += [2 * claims.problem.eps * max(abs(shares[block]), scattered)]
        claim = claims.slope(upstream, vector) if claims.forward_mode else sum(shares.values())
        if len(shares) == 1:
            shares = dict.fromkeys(shares, claim)
        scale = max(norm(terms), abs(measured))
        # Errors under independent random signs add in quadrature.
        noise, own = 2 * norm(upstream * self.slope.bound), norm(np.array(rounding))
        faintest = scale / math.sqrt(len(shares))
        bound = noise + own + limits.SUSPICION * inquiry.allowance * faintest
        sums = limits.NOISE_MARGIN * norm(upstream) * peak(vector) if inquiry.slack.atol else 0.0
        slack = float(inquiry.slack.of(limits.NOISE_MARGIN * scale, sums))
        sizes = bound, noise + own, slack, scale
        return Trial(self, upstream, claim, measured, *sizes, shares, own > noise)

    def lined_up(self, plain: Trial) -> list[Trial]:
        """Under an upstream gradient with their own signs, slopes add up and rounding does not."""
        trial = self.trial(
            np.copysign(plain.upstream, self.slope.value, dtype=plain.upstream.dtype)
        )
        trial.bound = min(trial.bound, plain.bound + self.inquiry.allowance * trial.scale)
        return [trial] if math.isfinite(trial.claim) else []  # it may overflow


def _quantile(values: Array, among: Array, share: float) -> float:
    sample = thinned(values)[thinned(among)]
    sample = sample if sample.size > limits.SAMPLE**2 else thinned(values[among])
    return float(np.sort(sample)[int(share * sample.size)]) if sample.size else 0.0
