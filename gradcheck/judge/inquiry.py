"""The two sides of a gradient check, at one point."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gradcheck.judge.claims import Claims
from gradcheck.judge.problem import Problem
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.layout import Array
from gradcheck.numerics.oracles import Differences


class Inquiry:
    def __init__(
        self, problem: Problem, opening: Array, slack: Slack, rng: np.random.Generator
    ) -> None:
        self.problem, self.slack, self.rng = problem, slack, rng
        self.claims = Claims(problem, opening)
        self.allowance = problem.precision.allowance
        # At this resolution, more evaluations stop being worth their cost.
        self.goal = min(limits.GOAL * self.allowance, limits.WORST_RESOLUTION)

    @cached_property
    def oracle(self) -> Differences:
        return Differences(self.problem.function, self.problem.scales, self.rng)

    @cached_property
    def opinion(self) -> Claims:
        """The second opinion. Where there is none, it is NaN."""

        def pull(upstream: Array) -> Array:
            found = self.problem.second_opinion(upstream)
            return np.full(self.problem.inputs.size, np.nan) if found is None else found

        return Claims(self.problem, self.claims.opening, pull)

    def at(self, x: Array) -> Inquiry:
        return Inquiry(self.problem.at(x), self.claims.opening, self.slack, self.rng)
