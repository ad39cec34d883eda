"""The two sides of a gradient check: the analytic derivative, and finite differences."""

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
    """Holds all that the judge needs to compare one problem's derivative with its slope.

    `analytic` is what autodiff says, and `numeric` measures what it should say. Both remember their
    results, so every part of the judge shares one comparator for each point.
    """

    def __init__(
        self, problem: Problem, cotangent: Array, slack: Slack, rng: np.random.Generator
    ) -> None:
        """`cotangent` is a random one with no zeros, for wherever any cotangent will do."""
        self.problem, self.cotangent, self.slack, self.rng = problem, cotangent, slack, rng
        self.analytic = AnalyticDerivative(problem, cotangent)
        self.allowance = problem.precision.allowance
        # Once the resolution is this fine, more runs are not worth their cost.
        self.goal = min(limits.GOAL * self.allowance, limits.WORST_RESOLUTION)

    @cached_property
    def numeric(self) -> Differences:
        return Differences(self.problem.function, self.problem.scales, self.rng)

    @cached_property
    def built_in(self) -> AnalyticDerivative:
        """The VJP of the framework's built-in rules. Where there is none, it is NaN."""

        def vjp(cotangent: Array) -> Array:
            found = self.problem.built_in_vjp(cotangent)
            return np.full(self.problem.inputs.size, np.nan) if found is None else found

        return AnalyticDerivative(self.problem, self.cotangent, vjp)

    def at(self, x: Array) -> Comparator:
        return Comparator(self.problem.at(x), self.cotangent, self.slack, self.rng)

    def random_move(self) -> Array:
        """A move of natural size that differs in every entry, and so breaks every tie."""
        scales = self.problem.scales
        move = np.concatenate([scales.random(self.rng, block) for block in scales.of])
        return np.asarray(move * self.rng.uniform(0.75, 1, move.size))

    def nearby(self, among: Array | None = None) -> Comparator:
        """At a random point nearby. If `among` is given, only the entries that it flags move."""
        move = self.problem.safe_move / 4 * self.random_move()
        return self.at(self.problem.x + (move if among is None else move * among))
