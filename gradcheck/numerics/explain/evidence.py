"""Samples of autodiff and of the truth, to explain a fault that is already confirmed."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Ruling, rule
from gradcheck.numerics.confirm import Inquiry
from gradcheck.numerics.differences import Slope
from gradcheck.numerics.directions import Effort, Scales, signed_weights
from gradcheck.numerics.layout import Array, Block, norm, peak
from gradcheck.numerics.oracles import Differences, Oracle, Referenced
from gradcheck.numerics.outcome import Outcome
from gradcheck.numerics.probe import Probe
from gradcheck.numerics.problem import RealFunction


class Evidence:
    def __init__(self, inquiry: Inquiry) -> None:
        self.inquiry, self.claims, self.rng = inquiry, inquiry.claims, inquiry.rng
        self.problem, outputs = inquiry.claims.problem, inquiry.claims.problem.outputs
        self.truth: Oracle = inquiry.oracle
        # Shared by all the faults of a check, so that they share the backward passes too.
        opening = inquiry.claims.opening
        other = signed_weights(self.rng, outputs.size, 7) * peak(opening)
        self._upstreams = [opening, outputs.rounded(other)]
        self.thorough = True  # whether hypotheses that cost further passes are worth testing

    def about(self, outcome: Outcome) -> Evidence:
        view = copy.copy(self)
        view.truth = outcome.truth or self.inquiry.oracle
        few = len(self.problem.inputs.blocks) <= limits.MOST_TRACED
        measured = bool(outcome.fault and outcome.fault.curve)
        view.thorough = measured or (few and not self.inquiry.oracle.function.costly)
        return view

    def claimed(self, upstream: Array, entries: Sequence[int]) -> Array:
        return self.claims.entries(upstream, entries)

    def true(self, upstream: Array, entries: Sequence[int]) -> tuple[Array, Array]:
        """The right gradient at `entries`, and how far autodiff may lie from it."""
        slope = self.truth.gradient(upstream, entries)
        rounding = limits.places_of_a_sum(self.problem.eps) * peak(slope.value)
        bound = slope.bound + self.inquiry.allowance * np.abs(slope.value) + rounding
        return slope.value, np.where(slope.smooth, bound, np.inf)

    def along(self, block: Block, values: Array) -> tuple[Array, Array]:
        """The right slope of every output as one tensor moves by `values`, with its tolerance."""
        unit = self.claims.scales.of[block].typical
        direction = self.claims.scales.along([(block, values * unit, 1.0)])
        oracle = self.inquiry.oracle
        slope = self.truth.slopes(
            direction, oracle.efforts[0] if oracle.function.costly else Effort.QUICK
        )
        return slope.value / unit, self._tolerance(slope) / unit

    def column(self, entry: int) -> tuple[Array, Array]:
        if isinstance(self.truth, Referenced) and self.truth.measured is None:
            slope = self.truth.slopes(self.claims.scales.along_entry(entry), Effort.QUICK)
        else:
            slope = self.inquiry.oracle.column(entry)
        return slope.value, self._tolerance(slope)

    def _tolerance(self, slope: Slope) -> Array:
        return np.where(slope.smooth, slope.tolerance(self.inquiry.allowance), np.inf)

    def upstreams(self, entries: Sequence[int]) -> list[Array]:
        """Two random upstream gradients, which weigh only outputs that are smooth in `entries`."""
        if isinstance(self.truth, Referenced):
            return self._upstreams
        smooth = np.all([self.inquiry.oracle.column(entry).smooth for entry in entries], axis=0)
        return self._upstreams if smooth.all() else [u * smooth for u in self._upstreams]

    def agrees(self, block: Block, among: Array) -> bool:
        return self.ruling(block, among) == Ruling.AGREES

    def ruling(self, block: Block, among: Array) -> Ruling:
        """On the flagged entries of one input. Unresolved if noise hides a part of their slope."""
        scales = self.claims.scales
        values = scales.random(self.rng, block, np.repeat(among.ravel(), block.width))
        if not values.any():
            return Ruling.AGREES
        direction = scales.along([(block, values, 1.0)])
        probe = Probe(self.inquiry, [block], direction, self.inquiry.oracle.efforts[0])
        trial = probe.trial(self._upstreams[0] * probe.weights())
        found, limit = trial.comparison(), self.inquiry.limit
        if probe.unseen > limit * norm(probe.slope.value):
            return rule(found.disagrees, np.inf, limit)
        return rule(found.disagrees, found.own_resolution if trial.scale else 0.0, limit)

    def elsewhere(self, entry: int) -> tuple[float, float, float] | None:
        """Autodiff's gradient at a nearby point, with the right one and its tolerance."""
        if self.problem.x.size > limits.SMALL_INPUT or self._nearby is None:
            return None
        upstream, x = self._upstreams[0], self._nearby.scales.x
        vector = self.problem.inputs.one_hot(entry)
        if isinstance(self.truth, Referenced) and self.truth.measured is None:
            value = np.array([self.truth.reference.slope(upstream, vector, x)])
            slope = Slope(value, np.zeros(1), np.isfinite(value))
        else:
            slope = self._nearby.gradient(upstream, [entry])
        return self.claims.slope(upstream, vector, x), slope.value[0], self._tolerance(slope)[0]

    @cached_property
    def _nearby(self) -> Differences | None:
        problem = self.problem
        scales = self.claims.scales
        moves = np.concatenate([scales.random(self.rng, block) for block in scales.of])
        reach = np.where(problem.x, abs(problem.x), np.inf)  # so that no entry changes its sign
        x = problem.inputs.rounded(problem.x + np.clip(moves, -reach, reach) / 4)
        if not np.isfinite(y := problem.evaluate(x)).all():
            return None
        function = RealFunction(problem.evaluate, x, y, problem.outputs, problem.eps)
        return Differences(function, Scales(problem.inputs, x), self.rng)
