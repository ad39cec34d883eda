"""Samples of autodiff and of the truth, to explain a fault that is already confirmed."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.comparator import Comparator
from gradcheck.judge.outcome import Outcome
from gradcheck.judge.probe import Probe
from gradcheck.judge.reference import usual_rounding
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling, rule
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Direction, Effort, signed_weights
from gradcheck.numerics.layout import Array, Block, norm, peak
from gradcheck.numerics.slopes import SlopeSource


class Evidence:
    def __init__(self, comparator: Comparator) -> None:
        self.comparator, self.claims, self.rng = comparator, comparator.claims, comparator.rng
        self.problem, outputs = comparator.problem, comparator.problem.outputs
        self.truth: SlopeSource = comparator.oracle
        # Shared by all the faults of a check, so that they share the backward passes too.
        opening = comparator.claims.opening
        other = signed_weights(self.rng, outputs.size, 7) * peak(opening)
        self._cotangents = [opening, outputs.rounded(other)]
        self._shown_by: Array | None = None  # the upstream gradient under which the fault was found
        self.thorough = True  # whether hypotheses that cost further passes are worth testing

    def about(self, outcome: Outcome) -> Evidence:
        view = copy.copy(self)
        if outcome.truth is not None:
            own = outcome.truth.problem is self.problem
            view.truth = _Referenced(outcome.truth, self.comparator.oracle if own else None)
        view._shown_by = outcome.fault.cotangent if outcome.fault else None
        few = not limits.is_a_model(self.problem.inputs)
        measured = bool(outcome.fault and outcome.fault.curve)
        view.thorough = measured or (few and not self.comparator.oracle.function.costly)
        return view

    def claimed(self, cotangent: Array, entries: Sequence[int]) -> Array:
        return self.claims.entries(cotangent, entries)

    def true(self, cotangent: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        """The right gradient at `entries`, and how far autodiff may lie from it."""
        slope = self.truth.gradient(cotangent, entries)
        rounding = self.problem.precision.beside_neighbours * peak(slope.value)
        bound = slope.bound + self.comparator.allowance * np.abs(slope.value) + rounding
        return slope.value, np.where(slope.smooth, bound, np.inf)

    def along(self, block: Block, values: Array) -> tuple[Array, Array]:
        """The right slope of every output as one tensor moves by `values`, with its tolerance."""
        unit = self.claims.scales.of[block].typical
        direction = self.claims.scales.along([(block, values * unit, 1.0)])
        oracle = self.comparator.oracle
        slope = self.truth.slopes(
            direction, oracle.efforts[0] if oracle.function.costly else Effort.QUICK
        )
        return slope.value / unit, self._tolerance(slope) / unit

    def column(self, entry: int) -> tuple[Array, Array]:
        if isinstance(self.truth, _Referenced) and self.truth.measured is None:
            slope = self.truth.slopes(self.claims.scales.along_entry(entry), Effort.QUICK)
        else:
            slope = self.comparator.oracle.column(entry)
        return slope.value, self._tolerance(slope)

    def _tolerance(self, slope: Slope) -> Array:
        return np.where(slope.smooth, slope.tolerance(self.comparator.allowance), np.inf)

    def cotangents(self, entries: Sequence[int]) -> list[Array]:
        """Two random upstream gradients, which weigh only outputs that are smooth in `entries`."""
        if isinstance(self.truth, _Referenced):
            return self._cotangents
        smooth = np.all([self.comparator.oracle.column(entry).smooth for entry in entries], axis=0)
        return self._cotangents if smooth.all() else [u * smooth for u in self._cotangents]

    def agrees(self, block: Block, among: Array) -> bool:
        return self.ruling(block, among) == Ruling.AGREES

    def ruling(self, block: Block, among: Array) -> Ruling:
        """On the flagged entries of one input. Unresolved if noise hides a part of their slope."""
        scales = self.claims.scales
        values = scales.random(self.rng, block, np.repeat(among.ravel(), block.width))
        if not values.any():
            return Ruling.AGREES
        direction = scales.along([(block, values, 1.0)])
        probe = Probe(self.comparator, [block], direction, self.comparator.oracle.efforts[0])
        trial = probe.trial(self._cotangents[0] * probe.weights())
        # A sum over all outputs can drown a fault that its own output shows.
        own = self._shown_by
        if own is not None and probe.usable[own != 0].all() and probe.trial(own).disagrees:
            return Ruling.DISAGREES
        found, limit = trial.comparison(), limits.WORST_RESOLUTION
        if probe.unseen > limit * norm(probe.slope.value):
            return rule(found.disagrees, np.inf, limit)
        return rule(found.disagrees, found.own_resolution if trial.scale else 0.0, limit)

    def elsewhere(self, entry: int) -> tuple[float, float, float] | None:
        """Autodiff's gradient at a nearby point, with the right one and its tolerance."""
        if self.problem.x.size > limits.SMALL_INPUT or self._nearby is None:
            return None
        cotangent, nearby = self._cotangents[0], self._nearby
        tangent = self.problem.inputs.one_hot(entry)
        if isinstance(self.truth, _Referenced) and self.truth.measured is None:
            other = self.truth.reference.problem.at(nearby.problem.x)
            value = other.vjp(cotangent)[[entry]].astype(float)
            slope = Slope(value, np.zeros(1), np.isfinite(value))
        else:
            slope = nearby.oracle.gradient(cotangent, [entry])
        return nearby.claims.slope(cotangent, tangent), slope.value[0], self._tolerance(slope)[0]

    @cached_property
    def _nearby(self) -> Comparator | None:
        problem, scales = self.problem, self.claims.scales
        moves = np.concatenate([scales.random(self.rng, block) for block in scales.of])
        reach = np.where(problem.x, abs(problem.x), np.inf)  # so that no entry changes its sign
        moves = np.clip(moves, -reach, reach) * min(limits.OTHER_POINT * problem.safe_move, 1 / 4)
        nearby = self.comparator.at(problem.x + moves)
        return nearby if np.isfinite(nearby.problem.y).all() else None


class _Referenced:
    """Another gradient, taken as the truth. `measured` stands in where that has no answer."""

    def __init__(self, reference: AnalyticDerivative, measured: SlopeSource | None) -> None:
        self.reference, self.measured = reference, measured

    def gradient(self, cotangent: Array, entries: Sequence[int]) -> Slope:
        value = self.reference.entries(cotangent, entries)
        span = self.reference.problem.inputs.find(entries[0]).span
        rounding = usual_rounding(self.reference, self.reference.gradient(cotangent)[span])
        return Slope(value, np.full(value.shape, rounding), np.isfinite(value))

    def slopes(self, direction: Direction, effort: Effort) -> Slope:
        if self.measured is not None:
            return self.measured.slopes(direction, effort)
        problem = self.reference.problem
        count = problem.outputs.size
        if count > limits.MOST_REFERENCE_ROWS or count * problem.x.size > limits.LARGEST_TABLE:
            return Slope(np.zeros(count), np.full(count, np.inf), np.zeros(count, bool))
        rows = self.reference.jacobian
        bound = problem.precision.beside_neighbours * (np.abs(rows) @ np.abs(direction.tangent))
        return Slope(rows @ direction.tangent, bound, np.isfinite(bound))
