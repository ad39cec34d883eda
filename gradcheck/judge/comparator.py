"""The two sides of a gradient check: the analytic derivative, and finite differences."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gradcheck.judge.analytic import AnalyticDerivative
from gradcheck.numerics import thresholds as limits
from gradcheck.numerics.compare import Slack
from gradcheck.numerics.slopes import Differences
from gradcheck.numerics.vectors import Vector


class Comparator:
    """Holds all that the judge needs to compare one problem's derivative with its slope.

    `analytic` is what autodiff says, and `numeric` measures what it should say. Both remember their
    results, so every part of the judge shares one comparator for each point.
    """

    def __init__(
        self, analytic: AnalyticDerivative, slack: Slack, rng: np.random.Generator
    ) -> None:
        self.analytic, self.slack, self.rng = analytic, slack, rng
        self.problem, self.cotangent = analytic.problem, analytic.cotangent
        self.allowance = self.problem.precision.allowance
        # Once the resolution is this fine, more runs are not worth their cost.
        self.goal = min(limits.GOAL * self.allowance, limits.WORST_RESOLUTION)

    @cached_property
    def numeric(self) -> Differences:
        return Differences(self.problem.function, self.problem.scales, self.rng)

    @cached_property
    def built_in(self) -> AnalyticDerivative:
        """The VJP of the framework's built-in rules. Where there is none, it is NaN."""
        return AnalyticDerivative(self.problem, self.cotangent, self.problem.built_in_vjp)

    def moved(self, move: Vector) -> Comparator:
        return Comparator(
            AnalyticDerivative(self.problem.moved(move), self.cotangent), self.slack, self.rng
        )

    def random_move(self) -> Vector:
        """A move of natural size that differs in every entry, and so breaks every tie."""
        return self.problem.scales.random(self.rng, bits=23)

    def nearby(self, among: Vector | None = None) -> Comparator:
        """At a random point nearby. If `among` is given, only the entries that it moves move."""
        move = self.random_move() * (self.problem.safe_move / 4)
        if among is None:
            return self.moved(move)
        return self.moved(among.map(lambda block, part: move[block] * (part != 0)))
