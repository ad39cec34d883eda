"""The two sides of a gradient check, at one point."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.layout import Array
from gradcheck.numerics.slopes import Differences


class Comparator:
    def __init__(
        self, problem: Problem, opening: Array, slack: Slack, rng: np.random.Generator
    ) -> None:
        self.problem, self.slack, self.rng = problem, slack, rng
        self.claims = AnalyticDerivative(problem, opening)
        self.allowance = problem.precision.allowance
        # At this resolution, more evaluations stop being worth their cost.
        self.goal = min(limits.GOAL * self.allowance, limits.WORST_RESOLUTION)

    @cached_property
    def oracle(self) -> Differences:
        return Differences(self.problem.function, self.problem.scales, self.rng)

    @cached_property
    def opinion(self) -> AnalyticDerivative:
        """The second opinion. Where there is none, it is NaN."""

        def vjp(cotangent: Array) -> Array:
            found = self.problem.built_in_vjp(cotangent)
            return np.full(self.problem.inputs.size, np.nan) if found is None else found

        return AnalyticDerivative(self.problem, self.claims.opening, vjp)

    def at(self, x: Array) -> Comparator:
        return Comparator(self.problem.at(x), self.claims.opening, self.slack, self.rng)
