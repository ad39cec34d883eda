"""One problem's derivative, against the slope of another."""

from __future__ import annotations

from functools import cached_property

from gradcheck.judge.problem import Problem
from gradcheck.numerics.directions import Scales
from gradcheck.numerics.function import Function
from gradcheck.numerics.layout import Array


class Crossed:
    has_own_rules = True

    def __init__(self, derivative: Problem, slope: Problem) -> None:
        self._derivative, self._slope = derivative, slope
        self.inputs, self.outputs, self.x = derivative.inputs, derivative.outputs, derivative.x
        self.forward_mode, self.precision = derivative.forward_mode, derivative.precision
        self.reach = min(derivative.reach, slope.reach)
        self.takes_seeds = derivative.takes_seeds
        self.backward_draws_anew = derivative.backward_draws_anew

    @property
    def scales(self) -> Scales:
        return self._derivative.scales

    @property
    def y(self) -> Array:
        return self._slope.y

    @cached_property
    def function(self) -> Function:
        return self._slope.function

    def at(self, x: Array) -> Crossed:
        moved = self._derivative.at(x)
        return Crossed(moved, self._slope.at(moved.x))

    def pull(self, upstream: Array) -> Array:
        return self._derivative.pull(upstream)

    def push(self, tangent: Array) -> Array:
        return self._derivative.push(tangent)

    def second_opinion(self, upstream: Array) -> Array | None:
        return self._derivative.second_opinion(upstream)

    def doubt(self, upstream: Array, vector: Array, step: float) -> float:
        return self._derivative.doubt(upstream, vector, 0.0)
