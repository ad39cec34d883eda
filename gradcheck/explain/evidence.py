"""Takes samples of autodiff and of the right gradient, to explain a confirmed fault."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from gradcheck import clock
from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.fault import Fault
from gradcheck.judge.outcome import Outcome
from gradcheck.judge.probe import Probe
from gradcheck.judge.reference import usual_rounding
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling, rule
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Direction, Effort, power_of_two
from gradcheck.numerics.layout import Array, Block, norm, peak
from gradcheck.numerics.sampling import signed_weights
from gradcheck.numerics.vectors import Vector


def gather_evidence(outcomes: Iterable[Outcome]) -> Iterator[Evidence]:
    """For each fault that the judge has not explained already."""
    cotangents: dict[Comparator, list[Array]] = {}  # faults share these, and so share their VJPs
    for outcome in outcomes:
        if (fault := outcome.fault) is None or fault.diagnosis.explanation:
            continue
        if (comparator := fault.comparator) not in cotangents:
            first, outputs = comparator.cotangent, comparator.problem.outputs
            second = signed_weights(comparator.rng, outputs.size, 7) * peak(first)
            cotangents[comparator] = [first, outputs.rounded(second)]
        clock.doing(f"explaining the fault in '{outcome.block.name}'")
        yield Evidence(outcome.block, fault, cotangents[comparator])


class Evidence:
    """Answers questions about one wrong tensor: what does autodiff give here, and what is right?

    What is right comes from finite differences. If the fault has a standard, such as the gradient
    of the built-in rules or of a reference, entries of the gradient are taken from that at no cost.
    """

    def __init__(self, block: Block, fault: Fault, cotangents: list[Array]) -> None:
        self.block, self.fault, self._cotangents = block, fault, cotangents
        self.comparator = comparator = fault.comparator
        self.problem, self.rng = comparator.problem, comparator.rng
        self._standard = standard = fault.standard
        # The gradient of a user's reference is right by definition, whatever the slope is.
        self._reference = standard if standard and standard.problem is not self.problem else None
        cheap = (
            not limits.is_a_model(self.problem.inputs) and not comparator.numeric.function.costly
        )
        # Whether it is worth testing the hypotheses that cost further runs.
        self.thorough = fault.was_measured or cheap
        # The other tensors of a model are explained by what their comparison has shown already.
        self._sample = None if self.thorough else fault.sample

    def from_sample(self) -> Evidence | None:
        """Evidence that costs no run, if runs are costly and the fault's sample speaks for it.

        It does if the fault stays the same under a cotangent of the other sign and another size.
        """
        sample, comparator = self.fault.sample, self.comparator
        if sample is None or not (self.fault.was_measured and comparator.numeric.function.costly):
            return None
        reversal = -1 / power_of_two(peak(sample.cotangent))
        again = comparator.analytic.entries(sample.cotangent * reversal, sample.entries) / reversal
        if not norm(again - sample.analytic) <= limits.NEGLIGIBLE * norm(again - sample.right):
            return None
        quick = copy.copy(self)
        quick.thorough, quick._sample = False, sample
        return quick

    def cotangents(self, entries: Sequence[int]) -> list[Array]:
        """Random cotangents, which weigh only the outputs that are smooth in `entries`."""
        if self._sample is not None:
            return [self._sample.cotangent]
        if self._standard is not None:
            return self._cotangents
        smooth = np.all([self.comparator.numeric.column(k).smooth for k in entries], axis=0)
        return self._cotangents if smooth.all() else [c * smooth for c in self._cotangents]

    def analytic(self, cotangent: Array, entries: Sequence[int]) -> Array:
        """Autodiff's gradient at `entries`."""
        if (sample := self._sample) is not None:
            return sample.analytic[list(map(sample.entries.index, entries))]
        return self.comparator.analytic.entries(cotangent, entries)

    def true(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        """The right gradient at `entries`, and how far autodiff may lie from it."""
        if (sample := self._sample) is not None:
            slope = _known(sample.right[list(map(sample.entries.index, entries))], sample.rounding)
        elif self._standard is not None:
            value, sizes = self._standard.gradients.entries(cotangent, entries)
            slope = _known(value, usual_rounding(self._standard, sizes))
        else:
            slope = self.comparator.numeric.gradient(cotangent, entries)
        rounding = self.problem.precision.beside_neighbours * peak(slope.value)
        bound = slope.bound + self.comparator.allowance * np.abs(slope.value) + rounding
        return slope.value, np.where(slope.smooth, bound, np.inf)

    def along(self, values: Array) -> tuple[Array, Array]:
        """The right slope of every output as the tensor moves by `values`, with its tolerance."""
        scales, numeric = self.problem.scales, self.comparator.numeric
        unit = scales.of(self.block).typical
        direction = scales.along(Vector.of(scales.layout, {self.block: values * unit}))
        if self._reference is not None:
            slope = _slopes_of(self._reference, direction)
        else:
            effort = numeric.efforts[0] if numeric.function.costly else Effort.QUICK
            slope = numeric.slopes(direction, effort)
        return slope.value / unit, self._tolerance(slope) / unit

    def column(self, entry: int) -> tuple[Array, Array]:
        """The right slope of every output in one entry, with its tolerance."""
        if self._reference is not None:
            slope = _slopes_of(self._reference, self.problem.scales.along_entry(entry))
        else:
            slope = self.comparator.numeric.column(entry)
        return slope.value, self._tolerance(slope)

    def _tolerance(self, slope: Slope) -> Array:
        return np.where(slope.smooth, slope.tolerance(self.comparator.allowance), np.inf)

    def agrees(self, among: Array) -> bool:
        return self.ruling(among) == Ruling.AGREES

    def ruling(self, among: Array) -> Ruling:
        """Probes just the flagged entries. Unresolved if noise hides a part of their slope."""
        block, scales = self.block, self.problem.scales
        move = scales.random(self.rng, [block], {block: ~np.repeat(among.ravel(), block.width)})
        if not move[block].any():
            return Ruling.AGREES
        direction = scales.along(move)
        probe = Probe(self.comparator, [block], direction, self.comparator.numeric.efforts[0])
        trial = probe.trial(self._cotangents[0] * probe.weights())
        # A sum over all outputs can drown a fault that its own output shows.
        own = self.fault.cotangent
        if probe.usable[own != 0].all() and probe.trial(own).disagrees:
            return Ruling.DISAGREES
        found, limit = trial.comparison(), limits.WORST_RESOLUTION
        if probe.unseen > limit * norm(probe.slope.value):
            return rule(found.disagrees, np.inf, limit)
        return rule(found.disagrees, found.own_resolution if trial.scale else 0.0, limit)

    def elsewhere(self, entry: int) -> tuple[float, float, float] | None:
        """One entry of autodiff's gradient at another point, the right one, and its tolerance."""
        if self.problem.inputs.size > limits.SMALL_INPUT or self._other_point is None:
            return None
        cotangent, there = self._cotangents[0], self._other_point
        if self._reference is not None:
            moved = self._reference.problem.moved(there.problem.x - self.problem.x)
            slope = _known(AnalyticDerivative(moved, cotangent).entries(cotangent, [entry]), 0.0)
        else:
            slope = there.numeric.gradient(cotangent, [entry])
        analytic = there.analytic.slope(cotangent, Vector.one_hot(self.problem.inputs, entry))
        return analytic, slope.value[0], self._tolerance(slope)[0]

    @cached_property
    def _other_point(self) -> Comparator | None:
        problem = self.problem

        def clipped(block: Block, move: Array) -> Array:
            limit = np.where(x := problem.x[block], abs(x), np.inf)  # no entry changes its sign
            return np.clip(move, -limit, limit)

        size = min(limits.OTHER_POINT * problem.safe_move, 1 / 4)
        there = self.comparator.moved(problem.scales.random(self.rng).map(clipped) * size)
        return there if np.isfinite(there.problem.y).all() else None


def _known(value: Array, rounding: float) -> Slope:
    """Entries of a right gradient, in the form of measured ones."""
    return Slope(value, np.full(value.shape, rounding), np.isfinite(value))


def _slopes_of(reference: AnalyticDerivative, direction: Direction) -> Slope:
    """A JVP from the reference's whole Jacobian. If that is too large, nothing is known."""
    problem = reference.problem
    count = problem.outputs.size
    if count > limits.MOST_REFERENCE_ROWS or count * problem.inputs.size > limits.LARGEST_TABLE:
        return Slope(np.zeros(count), np.full(count, np.inf), np.zeros(count, bool))
    rows, tangent = reference.jacobian, direction.tangent.joined()
    bound = problem.precision.beside_neighbours * (np.abs(rows) @ np.abs(tangent))
    return Slope(rows @ tangent, bound, np.isfinite(bound))
