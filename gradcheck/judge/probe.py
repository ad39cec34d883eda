"""A probe measures the slope of every output along one direction, and compares it with autodiff.

It tests the identity ⟨u, Jv⟩ = ⟨Jᵀu, v⟩ for a tangent v and a cotangent u. The left side comes from
finite differences along v, and the right side from one backward pass. The differences do not
depend on u, so one probe serves any number of cotangents.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.gradients import Product
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Comparison, compare, local_scale
from gradcheck.numerics.directions import Direction, Effort, equal_weights, power_of_two
from gradcheck.numerics.layout import EPS32, Array, Block, chunks, norm, peak, thinned
from gradcheck.numerics.vectors import Flags


@dataclass(frozen=True, eq=False)
class Trial:
    """Both sides of the identity, for one probe and one cotangent."""

    probe: Probe
    cotangent: Array
    analytic: float
    measured: float
    bound: float  # the gap that a right gradient may show
    rounding: float  # the part of `bound` that was measured, and is not merely allowed
    slack: float  # what the user's `rtol` and `atol` add
    scale: float  # the size that the sum would have under random signs, or its own if larger
    shares: dict[Block, float]  # each tensor's part of `analytic`

    def comparison(self, signal: float | None = None) -> Comparison:
        """`signal` is the part of the slope that the resolution is to refer to."""
        signal = self.scale if signal is None else signal
        return compare(self.analytic, self.measured, self.bound, self.slack, signal)

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.measured)

    @property
    def disagrees(self) -> bool:
        """If no output is usable, the cotangent is zero, and the trial shows nothing."""
        return self.comparison().disagrees and bool(self.cotangent.any())

    @property
    def is_sharp(self) -> bool:
        """Whether it would show an error of 1%."""
        return self.bound < limits.WORST_RESOLUTION * self.scale

    @property
    def resolves_each_tensor(self) -> bool:
        """Whether a second probe, along the gradient's signs, would add nothing."""
        least = min(map(abs, self.shares.values())) * self.probe.comparator.allowance
        return max(self.gap, self.rounding) <= limits.SUSPICION * least / 2


class Probe:
    """The measured slopes of all outputs along one direction, in which some tensors move.

    An output that lies on a kink, or is far noisier than the others, is not `usable`. Leaving it
    out keeps it from spoiling the sum over the rest.
    """

    def __init__(
        self,
        comparator: Comparator,
        blocks: list[Block],
        direction: Direction,
        effort: Effort,
        zeros: Sequence[Block] = (),
    ) -> None:
        """The tensors in `zeros` move too, at random. Autodiff says that they add nothing."""
        self.comparator, self.blocks = comparator, blocks
        self.direction, self.effort = direction, effort
        if zeros:
            also = comparator.problem.scales.random(comparator.rng, zeros)
            direction = replace(direction, tangent=direction.tangent + also)
        self.slope = slope = comparator.numeric.slopes(direction, effort)
        self.usable = slope.smooth.copy()
        self.noisiest = peak(slope.bound)
        self.unseen = 0.0  # how large the slopes of the outputs that are left out may be
        for output in comparator.problem.outputs.blocks:
            span = output.span
            self.usable[span] &= ~_noisy(slope.value[span], slope.bound[span], self.usable[span])
        self.exclude(~self.usable)

    def exclude(self, outputs: Array) -> None:
        """Leaves out the flagged outputs."""
        if outputs.any():
            most = np.where(self.slope.smooth, np.abs(self.slope.value) + self.slope.bound, np.inf)
            self.unseen += norm(most[outputs])
            self.usable &= ~outputs
            self.slope.value[outputs] = self.slope.bound[outputs] = 0

    @property
    def crosses_a_kink(self) -> bool:
        """Whether the slopes on its two sides differ by more than curvature and rounding do."""
        slope, function = self.slope, self.comparator.numeric.function
        if not slope.smooth.all():
            return True
        step_size = min(self.direction.step_sizes(self.effort, function.eps)[:3])
        rounding = limits.JUMP_ULPS * function.eps * peak(function.magnitudes) / step_size
        imprecise = norm(slope.bound) > limits.SHARP * norm(slope.value)
        return self.noisiest > rounding and (imprecise or not self.usable.all())

    def weights(self) -> Array:
        """Magnitudes for a cotangent, under which each output tensor counts the same.

        Within a tensor, a noisy output weighs less. None weighs more than the median one that
        moves: an output that is constant, or shows no noise by luck, would take all the weight.
        """
        slope, problem = self.slope, self.comparator.problem
        sizes = np.abs(slope.value) + slope.bound / self.comparator.allowance
        for output in problem.outputs.blocks:
            part, value = sizes[output.span], slope.value[output.span]
            np.maximum(part, _quantile(part, value != 0, 0.5) or peak(sizes) or 1.0, out=part)
        weights = equal_weights(sizes, problem.precision.eps)
        return np.asarray(weights * self.usable, problem.outputs.dtype)

    def trials(self, cotangents: list[Array]) -> list[Trial]:
        """A trial for each cotangent. A large one, after the first, is dropped if it overflows."""
        small, *large = map(self.trial, cotangents)
        return [small, *(trial for trial in large if math.isfinite(trial.analytic))]

    def trial(self, cotangent: Array, derivative: AnalyticDerivative | None = None) -> Trial:
        """Compares the measured slopes with autodiff, or with another `derivative`."""
        comparator, tangent = self.comparator, self.direction.tangent
        derivative, precision = derivative or comparator.analytic, comparator.problem.precision
        terms = cotangent * self.slope.value
        measured = float(terms.sum(dtype=np.float64))
        products = derivative.gradients.products(cotangent, tangent)
        shares = {block: products[block].value for block in self.blocks}
        if derivative.forward_mode:
            analytic = derivative.slope(cotangent, tangent)
        else:
            analytic = sum(shares.values())
        if len(shares) == 1:
            shares = dict.fromkeys(shares, analytic)
        scale = max(norm(terms), abs(measured))
        scattered = Product.total(products.values()).scatter
        # Errors under independent random signs add in quadrature.
        rounding = 2 * norm(cotangent * self.slope.bound)
        rounding += limits.rounding_of_a_sum(precision.eps) * max(scattered, scale)
        # A 16-bit constant excuses an error in each entry. In their sum, so much would hide faults.
        floor = limits.SUSPICION * limits.allowance(precision.eps) + min(precision.constants, EPS32)
        bound = rounding + floor * scale / math.sqrt(len(shares))
        summed = 0.0
        if comparator.slack.atol:
            summed = limits.NOISE_MARGIN * norm(cotangent) * tangent.peak
        slack = float(comparator.slack.of(limits.NOISE_MARGIN * scale, summed))
        return Trial(self, cotangent, analytic, measured, bound, rounding, slack, scale, shares)


def _noisy(value: Array, bound: Array, usable: Array) -> Array:
    """Flags the outputs of one tensor whose error is far above the typical one, and above 1%."""
    # Most outputs may lie on kinks, so a low quantile stands for the good ones.
    if not (typical := _quantile(bound, usable & (value != 0), 0.1)):
        return np.zeros_like(usable)
    noisy = bound > limits.NOISY_OUTPUT * typical
    if noisy.any():  # the 1 of a saturated softmax looks noisy only beside its zeros
        noisy &= bound > EPS32 * local_scale(value * usable)
    return np.asarray(noisy & ~(bound <= limits.WORST_RESOLUTION * np.abs(value)))


def _quantile(values: Array, among: Array, share: float) -> float:
    sample = thinned(values)[thinned(among)]
    if sample.size <= limits.SMALLEST_QUANTILE_SAMPLE:
        sample = thinned(values[among])
    return float(np.sort(sample)[int(share * sample.size)]) if sample.size else 0.0


def at_random(comparator: Comparator, blocks: list[Block], still: Flags) -> Direction:
    """A random direction, scaled so that each tensor has about the same share of the slope."""
    analytic, scales = comparator.analytic, comparator.problem.scales
    shares = [1.0 if b in analytic.zero_gradients else analytic.sensitivities[b] for b in blocks]
    factors = dict(zip(blocks, _equalisers(comparator, shares), strict=True))
    return scales.along(scales.random(comparator.rng, blocks, still), factors)


def along_gradient(first: Probe, cotangent: Array, still: Flags) -> Direction:
    """A direction with the gradient's signs. No terms cancel, so a common factor shows clearly.

    Of the gradient, one bit is kept for each entry: the sign of that entry's move. The same
    backward pass also serves the `first` probe's trial of this cotangent.
    """
    comparator, blocks = first.comparator, first.blocks
    scales, gradients = comparator.problem.scales, comparator.analytic.gradients
    # Relative moves stay inside the domain.
    move = scales.random(comparator.rng, blocks, still, relative=True)
    signs, products = dict[Block, Array](), dict[Block, Product]()
    for block, gradient in gradients.parts(cotangent, blocks, along=first.direction.tangent):
        part = move[block]
        signs[block] = np.packbits((gradient < 0) | (gradient == 0) & (part < 0))
        products[block] = Product.of(_with_signs(part, signs[block]), gradient)
        del part, gradient  # or else they would live on while the next one is computed
    # Each tensor gets a random sign, so that the faults of two tensors are unlikely to cancel.
    equalisers = _equalisers(comparator, [abs(products[block].value) for block in blocks])
    drawn = (comparator.rng.choice([-1, 1], len(blocks)) * equalisers).tolist()
    factors = dict(zip(blocks, drawn, strict=True))
    direction = scales.along(move.map(lambda b, part: _with_signs(part, signs[b])), factors)
    scaled = {block: products[block].times(factors[block]) for block in blocks}
    gradients.note_products(cotangent, direction.tangent, scaled)
    return direction


def _with_signs(part: Array, packed: Array) -> Array:
    """`packed` has a bit for each entry, which is set if that is to be negative."""
    signed = np.empty_like(part)
    for span in chunks(part.size):
        bits = np.unpackbits(packed[span.start // 8 :], count=span.stop - span.start)
        np.copysign(part[span], -bits.view(np.int8), out=signed[span])
    return signed


def _equalisers(comparator: Comparator, shares: list[float]) -> list[float]:
    """A factor for each tensor that brings its share of the slope down to the smallest one."""
    least = min((share for share in shares if share > 0), default=1.0)
    # The long step sizes of float32 would move many tensors at once too far.
    crowd = math.sqrt(len(shares)) if comparator.numeric.function.eps >= EPS32 else 1.0
    return [power_of_two((least / share if share > 0 else 1.0) / crowd) for share in shares]
